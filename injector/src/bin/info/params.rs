//! The table of settings, as JSON and as the Markdown table in the manual.

use protocol::settings::{Flag, PREFIX, Setting, Settings, TABLE};
use serde_json::{Value, json};

pub fn facts(settings: &Settings) -> Value {
    let describe = |(row, value, origin): (&Setting, String, &str)| {
        let facts = json!({"type": row.kind, "allowed": row.allowed, "default": row.default, "value": value, "origin": origin, "help": row.help});
        (format!("{PREFIX}{}", row.name), facts)
    };
    settings.current().map(describe).collect()
}

pub fn markdown() -> String {
    let line = |row: &Setting| {
        let flag = if matches!(row.flag, Flag::None) {
            String::new()
        } else {
            format!(", `--{}`", row.name.to_lowercase().replace('_', "-"))
        };
        let default = if row.default.is_empty() { String::new() } else { format!("`{}`", row.default) };
        let allowed = row.allowed.replace('\\', "\\\\").replace('*', "\\*");
        format!("| `{PREFIX}{}`{flag} | {default} | {allowed} | {} |\n", row.name, row.help)
    };
    format!(
        "| Setting | Default | Takes | Meaning |\n| --- | --- | --- | --- |\n{}",
        String::from_iter(TABLE.iter().map(line))
    )
}
