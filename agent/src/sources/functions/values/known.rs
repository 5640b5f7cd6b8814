//! The prototypes of libc's common functions, which need no debug information.

use trace::values::Type;

use super::placement::{self, Shape};
use super::plan::Plan;

/// One prototype a line. Functions that share one have `|` between their names.
const PROTOTYPES: &str = include_str!("prototypes.txt");

fn shape(name: &str) -> Option<Shape> {
    Some(match name {
        "void" => Shape::Empty,
        "int" => Shape::Scalar(Type::Signed, 4),
        "long" => Shape::Scalar(Type::Signed, 8),
        "unsigned" => Shape::Scalar(Type::Unsigned, 4),
        "size_t" => Shape::Scalar(Type::Unsigned, 8),
        "float" => Shape::Scalar(Type::Float, 4),
        "double" => Shape::Scalar(Type::Float, 8),
        "void*" => Shape::Scalar(Type::Address, 8),
        "char*" => Shape::Scalar(Type::Text, 8),
        _ => return None,
    })
}

/// A prototype's result, names and parameters.
fn parts(prototype: &str) -> Option<(&str, &str, &str)> {
    let (result, rest) = prototype.split_once(' ')?;
    let (names, parameters) = rest.strip_suffix(')')?.split_once('(')?;
    Some((result, names, parameters))
}

fn plan_of(result: &str, parameters: &str) -> Option<Plan> {
    let result = shape(result)?;
    let parameter = |text: &str| text.split_once(' ').and_then(|(kind, name)| Some((shape(kind)?, name.to_owned())));
    let parameters: Vec<_> = parameters.split_terminator(", ").map(parameter).collect::<Option<_>>()?;
    let places = placement::places(parameters.iter().map(|(shape, _)| shape), &result);
    let slots = parameters.into_iter().zip(places).map(|((shape, name), places)| shape.slot(name, &places));
    Some(Plan::new(slots.collect(), Some(result.result_slot())))
}

/// The plan for the function of libc that has this name.
pub fn plan(symbol: &[u8]) -> Option<Plan> {
    let mut all = PROTOTYPES.lines().filter_map(parts);
    let (result, _, parameters) = all.find(|(_, names, _)| names.split('|').any(|name| name.as_bytes() == symbol))?;
    plan_of(result, parameters)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_prototype_can_be_read() {
        for line in PROTOTYPES.lines() {
            let plan = parts(line).and_then(|(result, _, parameters)| plan_of(result, parameters)).expect(line);
            assert_eq!(plan.arguments.len(), line.matches(',').count() + usize::from(!line.ends_with("()")), "{line}");
        }
    }
}
