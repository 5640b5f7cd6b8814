//! `inject-info`: describes this build and what works on this machine (`system`, `probes`), lists the settings
//! (`params`), or says what could be traced in a `program`. Each module gives a JSON tree, which is printed as JSON, as
//! `key:value` lines, or as indented text.

mod params;
mod probes;
mod program;
mod system;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use inject_run::cli::{Environment, Manuals};
use protocol::settings::Settings;
use report::words::printable;
use serde_json::{Value, json};

/// Says what inject can do here, what it can be told, and what it could trace in a program.
#[derive(Parser)]
#[command(name = "inject-info", version)]
struct Arguments {
    /// Look at this program, without running it
    #[arg(conflicts_with_all = ["params", "self_test"])]
    program: Option<PathBuf>,
    /// List every setting, with its current value and where that is from
    #[arg(long)]
    params: bool,
    /// Provoke each event that the settings ask for, and fail unless all arrive
    #[arg(long)]
    self_test: bool,
    /// Print key:value lines
    #[arg(long, visible_alias = "parseable", conflicts_with = "json")]
    parsable: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print the table of settings that the manual has
    #[arg(long, hide = true)]
    markdown: bool,
    /// Try one mechanism, in a process of its own
    #[arg(long, hide = true)]
    probe: Option<String>,
    #[command(flatten)]
    manuals: Manuals,
}

fn value_text(value: &Value) -> String {
    match value {
        Value::String(text) => printable(text),
        Value::Bool(flag) => if *flag { "yes" } else { "no" }.into(),
        Value::Array(items) if !items.is_empty() => Vec::from_iter(items.iter().map(value_text)).join(", "),
        Value::Array(_) | Value::Null => "none".into(),
        other => other.to_string(),
    }
}

fn parsable(path: &str, facts: &Value) -> String {
    match facts.as_object() {
        Some(parts) => parts.iter().map(|(key, part)| parsable(&format!("{path}{}:", printable(key)), part)).collect(),
        None => format!("{path}{}\n", value_text(facts)),
    }
}

fn indented_text(depth: usize, facts: &Value) -> String {
    let part = |(key, part): (&String, &Value)| {
        let name = format!(
            "{}{}",
            "  ".repeat(depth),
            printable(if key.contains(char::is_lowercase) { key.replace('_', " ") } else { key.clone() })
        );
        match part.as_object() {
            Some(_) if part["works"].is_boolean() => format!(
                "{name:26} {}\n",
                part["reason"].as_str().map_or("works".into(), |why| format!("no: {}", printable(why)))
            ),
            Some(_) => format!("{name}\n{}", indented_text(depth + 1, part)),
            None => format!("{name:26} {}", value_text(part)).trim_end().to_owned() + "\n",
        }
    };
    facts.as_object().into_iter().flatten().map(part).collect()
}

fn run(arguments: &Arguments) -> anyhow::Result<bool> {
    if let Some(printed) = arguments.manuals.print::<Arguments>() {
        return Ok(printed.map(|()| true)?);
    } else if let Some(name) = &arguments.probe {
        return Ok(probes::try_here(name).inspect_err(|why| eprintln!("inject: {why}")).is_ok());
    } else if arguments.markdown {
        return Ok(io::stdout().write_all(params::markdown().as_bytes()).map(|()| true)?);
    }
    let environment = Environment::current();
    let mut settings = Settings::default();
    let errors = settings.fill_from(|name| environment.get(name));
    if let Some(error) = errors.first().filter(|_| arguments.self_test) {
        anyhow::bail!("in the environment: {error}");
    }
    let warnings =
        errors.iter().map(ToString::to_string).chain(environment.unknown_settings()).chain(settings.remarks());
    warnings.for_each(|warning| eprintln!("inject-info: warning: {}", printable(warning)));
    let mut facts = match &arguments.program {
        Some(path) => json!({"program": program::facts(path).with_context(|| format!("cannot read {path:?}"))?}),
        None if arguments.params || arguments.self_test => json!({}),
        None => system::facts(),
    };
    if arguments.params {
        facts["params"] = params::facts(&settings);
    }
    let outcomes = if arguments.self_test { probes::self_test(&settings) } else { Vec::new() };
    let is_text = !arguments.json && !arguments.parsable;
    if arguments.self_test && !is_text {
        facts["self_test"] = outcomes.iter().cloned().collect();
    }
    let text = if arguments.json {
        format!("{facts:#}\n")
    } else if arguments.parsable {
        parsable("", &facts)
    } else {
        indented_text(0, &facts)
            + &String::from_iter(outcomes.iter().map(|(name, outcome)| format!("{name}: {outcome}\n")))
    };
    io::stdout()
        .write_all(text.as_bytes())
        .or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })?;
    Ok(outcomes.iter().all(|(_, outcome)| outcome.starts_with("ok")))
}

fn main() -> ExitCode {
    match run(&Arguments::parse()) {
        Ok(passed) => u8::from(!passed).into(),
        Err(error) => {
            eprintln!("inject-info: {}", printable(format!("{error:#}")));
            ExitCode::from(2)
        }
    }
}
