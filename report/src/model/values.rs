//! The arguments and results of calls, for people and as JSON. A string is never anything but text in either.

use std::fmt;

use serde_json::json;
use trace::values::{Value, Values};

use crate::words::{printable, shortened};

/// A value as a person reads it.
pub struct Shown<'a>(pub &'a Value);

impl fmt::Display for Shown<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self.0 {
            Value::Unknown => out.write_str("?"),
            // A large number in a register of unknown type is most likely an address.
            Value::Register(number) if number > u32::MAX.into() => write!(out, "{number:#x}"),
            Value::Signed(number) | Value::Register(number) => write!(out, "{number}"),
            Value::Unsigned(number) => write!(out, "{number}"),
            Value::Single(number) => write!(out, "{number:?}"),
            Value::Double(number) => write!(out, "{number:?}"),
            Value::Address(address) => write!(out, "{address:#x}"),
            Value::Text { ref bytes, is_cut } => {
                let quoted =
                    bytes.iter().flat_map(|byte| b"\\\"".contains(byte).then_some(b'\\').into_iter().chain([*byte]));
                write!(out, "\"{}\"{}", printable(Vec::from_iter(quoted)), if is_cut { "..." } else { "" })
            }
        }
    }
}

/// A C++ function's name without the types of its parameters.
fn without_parameters(name: &str) -> &str {
    let mut depth = 0;
    let is_opening = |&(_, letter): &(usize, char)| {
        depth += i32::from(letter == ')') - i32::from(letter == '(');
        letter == '(' && depth == 0
    };
    let last_list = name.char_indices().rev().find(is_opening).map(|(at, _)| at);
    // Other brackets are followed by more of the name, as in `(anonymous namespace)::f` or Rust's `<(A, B) as T>::f`.
    let is_at_end =
        name.rsplit(')').next().is_some_and(|rest| rest.is_empty() || rest.starts_with(' ') && !rest.contains("::"));
    last_list.filter(|&at| at > 0 && is_at_end).map_or(name, |at| &name[..at])
}

/// `name(first=1, second="two")`, or only the name if there are no values. The name has at most `most` characters.
pub fn invocation(name: &str, arguments: Option<Values<'_>>, most: usize) -> String {
    let Some(values) = arguments else { return shortened(name, most) };
    let all = Vec::from_iter(values.arguments().map(|(name, value)| format!("{}={}", printable(name), Shown(&value))));
    format!("{}({})", shortened(without_parameters(name), most), all.join(", "))
}

/// ` = 3`, or nothing.
pub fn outcome(result: Option<Values<'_>>) -> String {
    result.and_then(Values::result).map(|value| format!(" = {}", Shown(&value))).unwrap_or_default()
}

pub fn is_cut(value: &Value) -> bool {
    matches!(value, Value::Text { is_cut: true, .. })
}

pub fn as_json(value: &Value) -> serde_json::Value {
    // By way of its digits, a `float` gets no more of them than it has.
    let float = || {
        let digits = Shown(value).to_string();
        digits.parse().ok().and_then(serde_json::Number::from_f64).map_or(digits.into(), serde_json::Value::Number)
    };
    match *value {
        Value::Unknown => serde_json::Value::Null,
        Value::Signed(number) | Value::Register(number) => number.into(),
        Value::Unsigned(number) => number.into(),
        Value::Single(_) | Value::Double(_) => float(),
        Value::Address(_) => Shown(value).to_string().into(),
        Value::Text { ref bytes, .. } => String::from_utf8_lossy(bytes).into(),
    }
}

/// A list of `{"name", "value"}`.
pub fn arguments_as_json(values: Values<'_>) -> serde_json::Value {
    let describe = |(name, value): (&str, Value)| {
        let mut object = json!({"name": name, "value": as_json(&value)});
        if is_cut(&value) {
            object["truncated"] = true.into();
        }
        object
    };
    values.arguments().map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_list_of_parameters_is_taken_off_a_name() {
        for (name, bare) in [
            ("step", "step"),
            ("ns::step(int, void (*)(int))", "ns::step"),
            ("Map::operator()(int) const", "Map::operator()"),
            ("(anonymous namespace)::step(int) [clone .isra.0]", "(anonymous namespace)::step"),
            ("<(A, B) as app::Step>::run", "<(A, B) as app::Step>::run"),
            ("app::run<(A, B)>", "app::run<(A, B)>"),
        ] {
            assert_eq!(without_parameters(name), bare);
        }
    }

    #[test]
    fn a_float_keeps_its_digits_and_one_that_json_lacks_is_a_string() {
        let all = [Value::Single(0.1), Value::Double(1e300), Value::Double(f64::NEG_INFINITY), Value::Single(f32::NAN)];
        assert_eq!(all.each_ref().map(as_json), [json!(0.1), json!(1e300), json!("-inf"), json!("NaN")]);
    }
}
