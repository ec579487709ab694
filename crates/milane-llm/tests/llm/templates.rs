//! Chat templates: where the loss falls, and what a stranger's template cannot do.

use milane_llm::chat::{ChatOptions, Message};
use milane_llm::data::{InspectOptions, inspect};
use milane_llm::{Result, Tokenizer};
use serde_json::{Value, json};

use crate::fixtures::{CHATML, Dir, as_people_save, assert_refused};

/// As Qwen3's does, it keeps the reasoning of the last answer only.
const FORGETFUL: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning }}</think>\n{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// The passages of a JSONL line that the loss falls on.
fn trained(template: Option<&str>, line: &Value, seq: usize) -> Result<Vec<String>> {
    let dir = Dir::with_tokenizer(template);
    let mut inspection = inspect(&InspectOptions {
        data: vec![dir.write("a.jsonl", line.to_string())],
        tokenizer: Some(dir.name().into()),
        seq: Some(seq),
        rows: 1,
        ..InspectOptions::default()
    })?;
    let passages = inspection.rows.remove(0).into_iter();
    Ok(passages.filter(|it| it.trained).map(|it| it.text).collect())
}

fn chat(turns: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    let turn = |(role, content)| json!({"role": role, "content": content, "reasoning": "hm"});
    json!({"messages": roles.zip(turns).map(turn).collect::<Vec<_>>()})
}

fn prompt(dir: &Dir) -> Result<String> {
    Tokenizer::open(dir.name())?
        .chat_template()?
        .unwrap()
        .prompt(&[Message::user(" hi ")], &ChatOptions::default())
}

#[test]
fn the_loss_falls_on_every_answer_and_its_end_token() {
    let line = chat(&["yes", "yes", "yes", "no", "unanswered"]);
    assert_eq!(
        trained(Some(CHATML), &line, 99).unwrap(),
        ["yes<|im_end|>", "no<|im_end|>"]
    );
    assert_eq!(
        trained(Some(FORGETFUL), &line, 99).unwrap(),
        ["yes<|im_end|>", "<think>hm</think>\nno<|im_end|>"]
    );
}

#[test]
fn the_last_answer_may_end_in_its_own_way() {
    let template = CHATML.replace(
        "<|im_end|>",
        "{{ eos_token if loop.last and m.role == 'assistant' else '<|im_end|>' }}",
    );
    let line = chat(&["a", "b", "c", "d"]);
    assert_eq!(
        trained(Some(&template), &line, 99).unwrap(),
        ["b<|im_end|>", "d<|endoftext|>"]
    );
}

#[test]
fn a_long_chat_is_cut_after_a_whole_answer() {
    let line = chat(&["a", "b", "c", &"#".repeat(40)]);
    assert_eq!(trained(Some(CHATML), &line, 40).unwrap(), ["b<|im_end|>"]);
    assert_refused(trained(Some(CHATML), &line, 8), &["do not fit --seq 8"]);
}

#[test]
fn every_shape_of_row_teaches_its_answer() {
    let pair = json!({"prompt": "Q: 1\nA:", "completion": "2"});
    let turn =
        |role, content| json!({"role": role, "content": [{"type": "text", "text": content}]});
    for line in [
        &pair,
        &json!({"conversations": [{"from": "human", "value": "1"}, {"from": "gpt", "value": "2"}]}),
        &json!({"prompt": [turn("user", "0"), turn("assistant", "0"), turn("user", "1")], "completion": [turn("assistant", "2")]}),
    ] {
        assert_eq!(trained(Some(CHATML), line, 99).unwrap(), ["2<|im_end|>"]);
    }
    assert_eq!(trained(None, &pair, 99).unwrap(), ["2<|endoftext|>"]);
}

#[test]
fn a_tool_call_is_rendered_or_refused() {
    let call = json!({"role": "assistant", "content": null, "tool_calls": [{"name": "f", "arguments": {"é": 1e-7}}]});
    let line = json!({"messages": [{"role": "user", "content": "hi"}, call]});
    assert_refused(
        trained(Some(CHATML), &line, 99),
        &["a.jsonl:1: ", "tool_calls"],
    );
    let template = CHATML.replace(
        "<|im_end|>",
        "{% for it in m.tool_calls %}{{ it | tojson }}{% endfor %}<|im_end|>",
    );
    assert_eq!(
        trained(Some(&template), &line, 99).unwrap(),
        [r#"{"name": "f", "arguments": {"é": 1e-07}}<|im_end|>"#]
    );
}

#[test]
fn the_template_is_found_in_either_file_however_it_was_saved() {
    let (dir, expected) = (
        Dir::with_tokenizer(None),
        "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n",
    );
    dir.edit("tokenizer_config.json", |it| {
        it["chat_template"] = json!([{"name": "default", "template": CHATML}])
    });
    assert_eq!(prompt(&dir).unwrap(), expected);
    dir.edit("tokenizer_config.json", |it| {
        it["chat_template"] = json!("outdated")
    });
    for bytes in as_people_save(CHATML) {
        dir.write("chat_template.jinja", bytes);
        assert_eq!(prompt(&dir).unwrap(), expected);
    }
}

#[test]
fn a_template_reads_no_file_and_comes_to_an_end() {
    for (template, cause) in [
        ("{% include 'tokenizer.json' %}", "failed at its line 1"),
        ("{{ messages.__class__.__mro__ }}", "failed at its line 1"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "fuel",
        ),
        (
            "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
            "recursion",
        ),
        (&format!("{{{{ {} }}}}", "(".repeat(100_000)), "recursion"),
        (&" ".repeat(1 << 20), "over the limit of 128 KiB"),
        (&format!("{{{{ x{} }}}}", "|e".repeat(60_000)), "500 levels"),
        ("{{ 'a' * 10 ** 12 }}", "fuel"),
        ("{{ range(10 ** 12) | list }}", "too many"),
        ("{{ '{:>9999999999}'.format(1) }}", "limit of 64.0 MiB"),
        (
            "{{ ('{0}' * 99999).format('a' * 99999) }}",
            "limit of 64.0 MiB",
        ),
        (
            "{{ ('%(a)s' * 9999) | format({'a': 'a' * 99999}) }}",
            "limit of 64.0 MiB",
        ),
        ("{{ ['a' * 999999] * 99999 ~ '' }}", "limit of 64.0 MiB"),
        (
            "{{ raise_exception('roles must alternate') }}",
            "roles must alternate",
        ),
    ] {
        assert_refused(prompt(&Dir::with_tokenizer(Some(template))), &[cause]);
    }
}

#[test]
fn a_value_cannot_hold_one_part_without_end() {
    for doubled in [
        "[a, a]",
        "(a, a)",
        "a, a",
        "{'x': a, 'y': a}",
        "dict(x=a, y=a)",
        "{}.get(0, [a] * 2)",
        "a | batch(2, a) | list",
        "a | zip(a)",
    ] {
        let steps = format!("{{% set a = {doubled} %}}").repeat(99);
        let template = format!("{{% set a = ['a' * 99999] %}}{steps}{{{{ a ~ '' }}}}");
        assert_refused(
            prompt(&Dir::with_tokenizer(Some(&template))),
            &["line 1", "limit of 64.0 MiB"],
        );
    }
}

#[test]
fn a_namespace_may_hold_itself() {
    let template = "{% set n = namespace(x=1) %}{% set m = namespace() %}\
        {% set n.s = n %}{% set m.s, m.t = m, [m] %}{{ n }} {{ m.t ~ '' }} {{ n == m }} {{ n.s.s.x }}";
    assert_eq!(
        prompt(&Dir::with_tokenizer(Some(template))).unwrap(),
        "<Namespace 0> [<Namespace 1>] False 1"
    );
}

/// The expected texts are Jinja2's.
#[test]
fn the_limits_change_no_text() {
    for (template, expected) in [
        ("{{ -[1, 2][1] * 3 + 1 - 2 * (1 + 1) }}", "-9"),
        ("{{ 'a' is in ['a b'][0].split() }}", "True"),
        (
            "{{ messages[0].nothing | default(x) is undefined }}",
            "True",
        ),
        ("{% set a, b = (1, 2), 'x=y' %}{{ a[1] }}{{ b }}", "2x=y"),
        (
            "{% set t = '{% set n.x = [1] %}' %}{{ t }}",
            "{% set n.x = [1] %}",
        ),
        ("{{ '%s is %03d' | format('a', 7) }}", "a is 007"),
        ("{% filter upper | trim %} é {% endfilter %}", "É"),
        (
            "{% macro new() %}{% set n = namespace(x='') %}{% set n.x | upper %}a{% endset %}{{ caller(n) }}{% endmacro %}\
            {% call(n) new() %}{% set n.x = n.x + 'b' %}{{ n.x }}{{ n['x'] }}{% endcall %}",
            "AbAb",
        ),
        (
            "{% for a in [[1, [2]], 3] recursive %}{{ loop(a) if a is iterable else '{:>2}'.format(a) }}{% endfor %}",
            " 1 2 3",
        ),
        (
            &format!("{{{{ ''{} }}}}", " + 'a'".repeat(300)),
            &"a".repeat(300),
        ),
    ] {
        let text = prompt(&Dir::with_tokenizer(Some(template)));
        assert_eq!(text.unwrap(), expected, "{template}");
    }
}
