//! Reduces a type to its [`Shape`].

use gimli::*;
use trace::values::Type;

use super::super::placement::Shape;
use crate::sys::arch::convention::Field;
use protocol::symbols::dwarf::{Entry, MAX_STEPS};

/// No convention looks into a larger structure.
const MAX_INSPECTED_BYTES: usize = 32;
/// Rust passes a larger value by its address.
const MAX_RUST_VALUE_BYTES: usize = 16;

/// The type that an entry has, without typedefs and qualifiers. None for `void`, and for one that cannot be read.
fn type_of<'u, 'a>(entry: &Entry<'u, 'a>) -> Option<Entry<'u, 'a>> {
    let aliases = [DW_TAG_typedef, DW_TAG_const_type, DW_TAG_volatile_type, DW_TAG_restrict_type, DW_TAG_atomic_type];
    let chain = std::iter::successors(entry.follow(DW_AT_type), |alias| alias.follow(DW_AT_type));
    chain.take(MAX_STEPS).find(|named| !aliases.contains(&named.tag()))
}

/// Whether the type of an entry is `void`, under whatever name.
fn is_void(entry: &Entry<'_, '_>) -> bool {
    let last = std::iter::successors(Some(entry.clone()), |alias| alias.follow(DW_AT_type)).take(MAX_STEPS).last();
    type_of(entry).is_none() && last.is_some_and(|last| !last.has(DW_AT_type))
}

fn size(named: &Entry<'_, '_>) -> Option<usize> {
    named.number(DW_AT_byte_size).map(|bytes| bytes as usize)
}

fn is_structure(named: &Entry<'_, '_>) -> bool {
    [DW_TAG_structure_type, DW_TAG_class_type, DW_TAG_union_type].contains(&named.tag())
}

/// The members and base classes that take room in an object.
fn members<'u, 'a>(structure: &Entry<'u, 'a>) -> impl Iterator<Item = Entry<'u, 'a>> {
    let is_part = |child: &Entry<'_, '_>| [DW_TAG_member, DW_TAG_inheritance].contains(&child.tag());
    structure.children().into_iter().filter(move |child| is_part(child) && !child.has(DW_AT_declaration))
}

fn number(named: &Entry<'_, '_>, bytes: usize) -> Option<Shape> {
    #[allow(non_upper_case_globals)]
    let kind = match DwAte(named.number(DW_AT_encoding)? as u8) {
        DW_ATE_signed | DW_ATE_signed_char => Type::Signed,
        DW_ATE_unsigned | DW_ATE_unsigned_char | DW_ATE_boolean | DW_ATE_UTF => Type::Unsigned,
        DW_ATE_float if bytes >= 4 => Type::Float,
        _ => return None,
    };
    Some(match bytes {
        0 => Shape::Empty,
        1..=8 => Shape::Scalar(kind, bytes as u32),
        _ => Shape::Wide,
    })
}

/// The shape of a number, an enumeration or a pointer.
fn scalar(named: &Entry<'_, '_>) -> Option<Shape> {
    #[allow(non_upper_case_globals)]
    match named.tag() {
        DW_TAG_base_type => number(named, size(named)?),
        DW_TAG_enumeration_type => {
            let bytes = size(named).filter(|&bytes| bytes <= 8)?;
            number(&type_of(named).unwrap_or_else(|| named.clone()), bytes)
                .or(Some(Shape::Scalar(Type::Signed, bytes as u32)))
        }
        DW_TAG_pointer_type => {
            // Rust's `char` has four bytes.
            let is_char = |target: Entry<'_, '_>| target.text(DW_AT_name) == Some(b"char") && size(&target) == Some(1);
            Some(Shape::Scalar(if type_of(named).is_some_and(is_char) { Type::Text } else { Type::Address }, 8))
        }
        DW_TAG_reference_type | DW_TAG_rvalue_reference_type | DW_TAG_unspecified_type => {
            Some(Shape::Scalar(Type::Address, 8))
        }
        _ => None,
    }
}

/// Adds the numbers in a value that starts at `offset`, and returns its size. Fails for what is not plain or not aligned.
fn add_fields(named: &Entry<'_, '_>, offset: usize, depth: usize, fields: &mut Vec<Field>) -> Option<usize> {
    (depth < MAX_STEPS && offset <= MAX_INSPECTED_BYTES && fields.len() < 256).then_some(())?;
    if let Some(Shape::Scalar(kind, bytes)) = scalar(named) {
        let bytes = bytes as usize;
        fields.push(Field { offset, bytes, is_float: kind == Type::Float });
        return offset.is_multiple_of(bytes).then_some(bytes);
    }
    if named.tag() == DW_TAG_array_type && !named.has(DW_AT_GNU_vector) {
        let length = |range: &Entry<'_, '_>| {
            range.number(DW_AT_count).or_else(|| range.number(DW_AT_upper_bound)?.checked_add(1))
        };
        let count = named.children().iter().try_fold(1, |count, range| length(range)?.checked_mul(count))?;
        let element = type_of(named).filter(|_| count <= MAX_INSPECTED_BYTES as u64)?;
        return (0..count).try_fold(0, |at, _| add_fields(&element, offset + at, depth + 1, fields)?.checked_add(at));
    }
    for member in members(Some(named).filter(|named| is_structure(named))?) {
        let start = |name, per_byte| Some(member.number(name)?.min(1 << 16) as usize / per_byte);
        let at = offset + start(DW_AT_data_member_location, 1).or_else(|| start(DW_AT_data_bit_offset, 8)).unwrap_or(0);
        if member.has(DW_AT_bit_size) {
            fields.push(Field { offset: at, bytes: 1, is_float: false });
        } else {
            add_fields(&type_of(&member)?, at, depth + 1, fields)?;
        }
    }
    size(named).filter(|&bytes| bytes <= MAX_INSPECTED_BYTES)
}

/// Whether a member function is a destructor, or a constructor that copies or moves, and is the programmer's own.
fn is_own_special_member(function: &Entry<'_, '_>, class: &Entry<'_, '_>) -> bool {
    let name = function.text(DW_AT_name).unwrap_or_default();
    let class_name = class.text(DW_AT_name).and_then(|name| name.split(|&byte| byte == b'<').next());
    let takes_own_kind = || {
        let mut parameters = function.children();
        parameters.retain(|child| child.tag() == DW_TAG_formal_parameter && !child.has(DW_AT_artificial));
        let [only] = &parameters[..] else { return None };
        let reference = type_of(only).filter(|named| named.tag() != DW_TAG_pointer_type && !is_structure(named))?;
        Some(type_of(&reference)?.position() == class.position())
    };
    let is_default = function.number(DW_AT_defaulted) == Some(DW_DEFAULTED_in_class.0.into());
    !(is_default || function.has(DW_AT_artificial) || function.has(DW_AT_deleted))
        && (name.starts_with(b"~") || Some(name) == class_name && takes_own_kind() == Some(true))
}

/// Whether C++ forbids copying a class byte by byte, so that it is passed by its address. clang says so, and gcc does not.
fn is_pinned(class: &Entry<'_, '_>, depth: usize) -> bool {
    if let Some(convention) = class.number(DW_AT_calling_convention) {
        return convention == DW_CC_pass_by_reference.0.into();
    }
    let pins = |child: &Entry<'_, '_>| {
        child.number(DW_AT_virtuality).is_some_and(|virtuality| virtuality != 0)
            || child.tag() == DW_TAG_subprogram && is_own_special_member(child, class)
    };
    let has_pinned_type = |member: Entry<'_, '_>| {
        let mut elements = std::iter::successors(type_of(&member), type_of).take(MAX_STEPS);
        let inner = elements.find(|named| named.tag() != DW_TAG_array_type);
        inner.is_some_and(|inner| is_structure(&inner) && is_pinned(&inner, depth + 1))
    };
    depth < MAX_STEPS && (class.children().iter().any(pins) || members(class).any(has_pinned_type))
}

fn c_structure(named: &Entry<'_, '_>) -> Option<Shape> {
    let bytes = size(named).filter(|_| is_structure(named))?;
    if is_pinned(named, 0) {
        return Some(Shape::Indirect);
    }
    let mut fields = Vec::new();
    if bytes <= MAX_INSPECTED_BYTES {
        add_fields(named, 0, 0, &mut fields)?;
    }
    // One that is aligned to more than a word may have padding before it.
    named.number(DW_AT_alignment).is_none_or(|alignment| alignment <= 8).then_some(Shape::Structure(bytes, fields))
}

fn rust_value(named: &Entry<'_, '_>) -> Option<Shape> {
    let first_member = || members(named).next()?.text(DW_AT_name);
    let name = named.text(DW_AT_name).unwrap_or_default();
    let is_pointer = name.starts_with(b"&") || name.starts_with(b"*");
    Some(match size(named)? {
        0 => Shape::Empty,
        16 if name == b"&str" || name == b"&mut str" => Shape::Str,
        16 if is_pointer || first_member() == Some(b"data_ptr") => Shape::FatPointer,
        1..=MAX_RUST_VALUE_BYTES => Shape::SmallRustValue,
        _ => Shape::Indirect,
    })
}

/// The shape of a parameter, or of a function's result.
pub fn shape_of(entry: &Entry<'_, '_>, has_rust_convention: bool) -> Shape {
    let Some(holder) = entry.holder_of(DW_AT_type).filter(|holder| !is_void(holder)) else {
        // An origin that cannot be read may have a type.
        let is_whole = |last: Entry<'_, '_>| !last.has(DW_AT_abstract_origin) && !last.has(DW_AT_specification);
        return if entry.origins().last().is_some_and(is_whole) { Shape::Empty } else { Shape::Unknown };
    };
    let composite = if has_rust_convention { rust_value } else { c_structure };
    type_of(&holder).and_then(|named| scalar(&named).or_else(|| composite(&named))).unwrap_or(Shape::Unknown)
}
