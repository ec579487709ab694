//! Rewrites a template's source so that [`bounds`](super::bounds) sees every value that it builds.
//!
//! The engine has no hook for that. The additions are on the same lines, and print nothing.

use minijinja::machinery::ast::{BinOpKind, Call, CallArg, Expr, Macro, Stmt};
use minijinja::machinery::{Span, parse};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Error, ErrorKind};

use super::bounds::{CHECK, FIELDS};

/// The compiler recurses once for each operator of a chain.
const MAX_DEPTH: usize = 500;

/// `[a, b]` becomes `[a, b].CHECK()`, and `set ns.x` becomes `set ns.FIELDS.x`.
pub(super) fn with_guards(source: &str, syntax: SyntaxConfig) -> Result<String, Error> {
    let mut guards = Guards {
        source,
        additions: Vec::new(),
        depth: 0,
    };
    guards.statement(&parse(source, "", syntax)?)?;
    guards.additions.sort_by_key(|it| it.0);
    let (mut out, mut copied) = (String::new(), 0);
    for (at, addition) in guards.additions {
        out += &source[copied..at];
        out += &addition;
        copied = at;
    }
    Ok(out + &source[copied..])
}

struct Guards<'a> {
    source: &'a str,
    /// Text to insert, by offset. Inner expressions come first.
    additions: Vec<(usize, String)>,
    depth: usize,
}

type Visited = Result<(), Error>;

impl Guards<'_> {
    fn append(&mut self, span: Span, text: String) {
        self.additions.push((span.end_offset as usize, text));
    }

    fn check_operand(&mut self, span: Span) {
        self.append(span, format!(".{}()", *CHECK));
    }

    fn check_group(&mut self, start: usize, span: Span) {
        self.additions.push((start, "(".into()));
        self.append(span, ")".into());
        self.check_operand(span);
    }

    fn body(&mut self, body: &[Stmt]) -> Visited {
        body.iter().try_for_each(|it| self.statement(it))
    }

    fn statement(&mut self, statement: &Stmt) -> Visited {
        match statement {
            Stmt::EmitRaw(_) | Stmt::Continue(_) | Stmt::Break(_) => Ok(()),
            Stmt::Template(it) => self.body(&it.children),
            Stmt::EmitExpr(it) => self.expression(&it.expr),
            Stmt::ForLoop(it) => {
                self.expressions(it.filter_expr.iter().chain([&it.iter]))?;
                self.body(&it.body).and(self.body(&it.else_body))
            }
            Stmt::IfCond(it) => {
                self.expression(&it.expr)?;
                self.body(&it.true_body).and(self.body(&it.false_body))
            }
            Stmt::WithBlock(it) => {
                self.expressions(it.assignments.iter().map(|it| &it.1))?;
                self.body(&it.body)
            }
            Stmt::Set(it) => {
                self.target(&it.target);
                let Expr::Tuple(tuple) = &it.expr else {
                    return self.expression(&it.expr);
                };
                // Only here may a tuple go without parentheses.
                self.expressions(&tuple.items)?;
                let start = it.span().start_offset as usize;
                let sign = self.source[start..].find('=').unwrap_or_default();
                self.check_group(start + sign + 1, it.span());
                Ok(())
            }
            Stmt::SetBlock(it) => {
                self.target(&it.target);
                self.expressions(&it.filter).and(self.body(&it.body))
            }
            Stmt::AutoEscape(it) => self.expression(&it.enabled).and(self.body(&it.body)),
            Stmt::FilterBlock(it) => self.expression(&it.filter).and(self.body(&it.body)),
            Stmt::Macro(it) => self.definition(it),
            Stmt::CallBlock(it) => self.call(&it.call).and(self.definition(&it.macro_decl)),
            Stmt::Do(it) => self.call(&it.call),
        }
    }

    fn definition(&mut self, definition: &Macro) -> Visited {
        self.expressions(&definition.defaults)?;
        self.body(&definition.body)
    }

    fn target(&mut self, target: &Expr) {
        match target {
            Expr::GetAttr(it) => self.append(it.expr.span(), format!(".{}", *FIELDS)),
            Expr::List(it) => it.items.iter().for_each(|it| self.target(it)),
            _ => {}
        }
    }

    fn call(&mut self, call: &Call) -> Visited {
        self.expression(&call.expr).and(self.arguments(&call.args))
    }

    fn arguments(&mut self, arguments: &[CallArg]) -> Visited {
        use CallArg::{Kwarg, KwargSplat, Pos, PosSplat};
        let values = arguments.iter();
        self.expressions(values.map(|(Pos(it) | Kwarg(_, it) | PosSplat(it) | KwargSplat(it))| it))
    }

    fn expressions<'e>(&mut self, all: impl IntoIterator<Item = &'e Expr<'e>>) -> Visited {
        all.into_iter().try_for_each(|it| self.expression(it))
    }

    fn expression(&mut self, expression: &Expr) -> Visited {
        self.operands(expression)?;
        let span = expression.span();
        match expression {
            Expr::List(_) | Expr::Tuple(_) | Expr::Map(_) | Expr::Call(_) => {
                self.check_operand(span);
            }
            Expr::Filter(_) => self.append(span, format!("|{}", *CHECK)),
            Expr::BinOp(it) if matches!(it.op, BinOpKind::Add | BinOpKind::Mul) => {
                self.check_group(span.start_offset as usize, span);
            }
            _ => {}
        }
        Ok(())
    }

    fn operands(&mut self, expression: &Expr) -> Visited {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            let cause = format!("an expression is over {MAX_DEPTH} levels deep");
            return Err(Error::new(ErrorKind::SyntaxError, cause));
        }
        let is_sum = |it: &Expr| matches!(it, Expr::BinOp(it) if matches!(it.op, BinOpKind::Add));
        match expression {
            Expr::Var(_) | Expr::Const(_) => Ok(()),
            Expr::UnaryOp(it) => self.expression(&it.expr),
            // A long sum is checked once, since the parser limits the depth of parentheses.
            Expr::BinOp(it) if is_sum(expression) && is_sum(&it.left) => {
                self.operands(&it.left).and(self.expression(&it.right))
            }
            Expr::BinOp(it) => self.expressions([&it.left, &it.right]),
            Expr::Compare(it) => {
                self.expressions(it.ops.iter().map(|it| &it.expr).chain([&it.expr]))
            }
            Expr::IfExpr(it) => {
                self.expressions(it.false_expr.iter().chain([&it.test_expr, &it.true_expr]))
            }
            Expr::Slice(it) => {
                let bounds = [&it.start, &it.stop, &it.step].into_iter().flatten();
                self.expressions(bounds.chain([&it.expr]))
            }
            Expr::Filter(it) => self.expressions(&it.expr).and(self.arguments(&it.args)),
            Expr::Test(it) => self.expression(&it.expr).and(self.arguments(&it.args)),
            Expr::GetAttr(it) => self.expression(&it.expr),
            Expr::GetItem(it) => self.expressions([&it.expr, &it.subscript_expr]),
            Expr::Call(it) => self.call(it),
            Expr::List(it) => self.expressions(&it.items),
            Expr::Tuple(it) => self.expressions(&it.items),
            Expr::Map(it) => self.expressions(it.keys.iter().chain(&it.values)),
        }?;
        self.depth -= 1;
        Ok(())
    }
}
