//! Templates that could take the whole process with them.

use crate::workshop::Workshop;

const DATA: &str = "data --data one.jsonl --tokenizer tokenizer";

fn with_template(template: &str) -> Workshop {
    let shop = Workshop::new();
    shop.write("one.jsonl", r#"{"prompt": "a", "completion": "b"}"#);
    shop.write("tokenizer/chat_template.jinja", template);
    shop
}

#[test]
fn a_template_that_doubles_a_value_is_stopped() {
    for doubled in [
        "n.s ~ n.s",
        "[n.s, n.s]",
        "n.s.replace('a', n.s)",
        "n.s.join([n.s, n.s])",
    ] {
        let looping =
            format!("{{% for a in range(60) %}}{{% set n.s = {doubled} %}}{{% endfor %}}");
        let template = format!("{{% set n = namespace(s='aa') %}}{looping}{{{{ n.s | tojson }}}}");
        with_template(&template).refuses(DATA, &["the chat template failed"]);
    }
}

#[test]
fn the_deepest_templates_do_not_overflow_the_stack() {
    let nested = format!("{}n.s{}", "[".repeat(50), "]".repeat(50));
    let nesting = format!(
        "{{% set n = namespace(s=[]) %}}{{% for a in range(6000) %}}{{% set n.s = {nested} %}}{{% endfor %}}"
    );
    for template in [
        format!("{{{{ 1{} }}}}", "+1".repeat(65_000)),
        format!("{{{{ x{} }}}}", "|e".repeat(65_000)),
        format!("{nesting}{{{{ n.s | tojson }}}}"),
        format!("{nesting}{{{{ n.s }}}}"),
        "{% set n = namespace() %}{% set n.s = n %}{{ n | tojson }}".into(),
    ] {
        with_template(&template).refuses(DATA, &["chat template"]);
    }
}
