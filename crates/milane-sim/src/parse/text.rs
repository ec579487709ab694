//! A parser of MIL text in the `program(1.3)` dialect.

use milane_mil::listing::{Binding, Declared, Listing, Statement};
use milane_mil::{DType, Literal, Tensor, Type};

use super::lexer::{Lexer, float};
use super::{MAX_RANK, Weights, check_size};
use crate::{Result, require};

/// The functions of a program. Errors name the line.
pub(crate) fn parse(source: &str, weights: &Weights) -> Result<Vec<Listing>> {
    check_size("model.mil", source.len())?;
    let mut parser = Parser {
        lexer: Lexer::new(source),
        weights,
    };
    parser
        .program()
        .map_err(|why| format!("model.mil:{}: {why}", parser.lexer.line()))
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    weights: &'a Weights,
}

impl Parser<'_> {
    fn symbols(&mut self, symbols: &str) -> Result<()> {
        symbols
            .split(' ')
            .try_for_each(|symbol| self.lexer.expect(symbol))
    }

    /// Items separated by commas, up to `close`.
    fn list<T>(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.lexer.eat(close) {
            if !items.is_empty() {
                self.lexer.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn name(&mut self) -> Result<String> {
        self.lexer.word().map(String::from)
    }

    fn key(&mut self) -> Result<String> {
        let key = self.name()?;
        self.lexer.expect("=").map(|()| key)
    }

    fn program(&mut self) -> Result<Vec<Listing>> {
        self.symbols("program ( 1.3 )")?;
        if self.lexer.eat("[") {
            self.build_info()?;
        }
        self.lexer.expect("{")?;
        let mut functions = vec![self.function()?];
        while !self.lexer.eat("}") {
            functions.push(self.function()?);
        }
        require!(self.lexer.is_at_end(), "text follows the program");
        Ok(functions)
    }

    fn build_info(&mut self) -> Result<()> {
        self.symbols("buildInfo = dict < string , string > ( {")?;
        self.list("}", |p| {
            p.lexer.expect("{")?;
            p.list("}", |p| p.lexer.quoted().map(drop))
        })?;
        self.symbols(") ]")
    }

    fn function(&mut self) -> Result<Listing> {
        self.lexer.expect("func")?;
        let name = self.name()?;
        self.symbols("< ios18 > (")?;
        let inputs = self.list(")", |p| p.declared().and_then(|ty| Ok((p.name()?, ty))))?;
        self.lexer.expect("{")?;
        let mut statements = Vec::new();
        while !self.lexer.eat("}") {
            statements.push(self.statement()?);
        }
        self.symbols("-> (")?;
        let outputs = self.list(")", Self::name)?;
        self.lexer.expect(";")?;
        Ok(Listing {
            name,
            inputs,
            statements,
            outputs,
        })
    }

    fn statement(&mut self) -> Result<Statement> {
        let (ty, name) = match self.lexer.peek_word() {
            "write_state" => (None, String::new()),
            _ => (Some(self.declared()?), self.key()?),
        };
        let op = self.name()?;
        self.lexer.expect("(")?;
        let arguments = self.list(")", |p| {
            let key = p.key()?;
            let bindings = if p.lexer.eat("(") {
                p.list(")", Self::binding)?
            } else {
                vec![p.binding()?]
            };
            Ok((key, bindings))
        })?;
        let mut attributes = Vec::new();
        if self.lexer.eat("[") {
            attributes = self.list("]", |p| Ok((p.key()?, p.literal()?)))?;
            attributes.retain(|(key, _)| key != "name");
        }
        self.lexer.expect(";")?;
        Ok(Statement {
            name,
            ty,
            op,
            arguments,
            attributes,
        })
    }

    fn binding(&mut self) -> Result<Binding> {
        match self.lexer.peek_word() {
            word @ ("true" | "false") => Err(format!("a bare {word} needs its type: bool({word})")),
            word if matches!(word, "tensor" | "string") || DType::from_name(word).is_some() => {
                self.literal().map(Binding::Literal)
            }
            _ => self.name().map(Binding::Name),
        }
    }

    fn declared(&mut self) -> Result<Declared> {
        if self.lexer.eat("string") {
            return Ok(Declared::String);
        }
        if self.lexer.eat("state") {
            self.lexer.expect("<")?;
            let ty = self.tensor_type()?;
            return self.lexer.expect(">").map(|()| Declared::State(ty));
        }
        Ok((&self.tensor_type()?).into())
    }

    fn tensor_type(&mut self) -> Result<Type> {
        if !self.lexer.eat("tensor") {
            return Ok(Type::new(self.dtype()?, []));
        }
        self.lexer.expect("<")?;
        let dtype = self.dtype()?;
        self.symbols(", [")?;
        let shape = self.list("]", |p| p.integer())?;
        require!(
            shape.len() <= MAX_RANK,
            "a tensor has more than {MAX_RANK} axes"
        );
        self.lexer.expect(">").map(|()| Type::new(dtype, shape))
    }

    fn dtype(&mut self) -> Result<DType> {
        let word = self.lexer.word()?;
        DType::from_name(word).ok_or_else(|| format!("'{word}' is not a type"))
    }

    fn integer<T: std::str::FromStr>(&mut self) -> Result<T> {
        let word = self.lexer.word()?;
        word.parse()
            .map_err(|_| format!("'{word}' is not an integer in range"))
    }

    fn string(&mut self) -> Result<String> {
        self.symbols("string (")?;
        let text = self.lexer.quoted()?;
        self.lexer.expect(")").map(|()| text.into())
    }

    fn literal(&mut self) -> Result<Literal> {
        if self.lexer.peek_word() == "string" {
            return self.string().map(Literal::String);
        }
        let ty = self.tensor_type()?;
        self.lexer.expect("(")?;
        let tensor = if self.lexer.eat("BLOBFILE") {
            self.symbols("( path =")?;
            let path = self.string()?;
            self.symbols(", offset = uint64 (")?;
            let offset = self.integer()?;
            self.symbols(") )")?;
            self.weights.tensor(&path, offset, ty)?
        } else {
            let values = self.elements(ty.dtype, ty.rank())?;
            require!(
                values.len() == ty.elements(),
                "{ty} is given {} values",
                values.len()
            );
            Tensor::from_values(ty, values).map_err(|error| error.to_string())?
        };
        self.lexer.expect(")").map(|()| Literal::Tensor(tensor))
    }

    /// A number, or lists of them nested at most `depth` deep.
    fn elements(&mut self, dtype: DType, depth: usize) -> Result<Vec<f64>> {
        if depth > 0 && self.lexer.eat("[") {
            return Ok(self.list("]", |p| p.elements(dtype, depth - 1))?.concat());
        }
        let word = self.lexer.word()?;
        let value = match dtype {
            DType::F16 | DType::F32 => float(word),
            DType::Bool => word.parse::<bool>().ok().map(f64::from),
            _ => word
                .parse()
                .ok()
                .filter(|&value| Tensor::scalar(dtype, value).values().eq([value])),
        };
        Ok(vec![value.ok_or_else(|| {
            format!("'{word}' is not a value of type {dtype}")
        })?])
    }
}
