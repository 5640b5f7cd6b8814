//! Reads from DWARF where a holder is declared, and which fields lead to its parts.

use std::collections::BTreeMap;

use gimli::constants::*;
use protocol::symbols::dwarf::{self, Entry, MAX_STEPS};
use trace::scan::{Holder, Link};

use super::files::Search;
use super::runtime;

/// In C++ and Rust a pointer's type may be that of a block's head alone. So a block is taken for an array only if it has
/// room for this many.
const LEAST_ELEMENTS: u64 = 16;

/// What debug information says of a holder.
#[derive(Clone, Default)]
pub struct Declaration {
    pub file: Option<String>,
    pub line: Option<u64>,
    /// For each part, the field that points to it, such as `.buckets` or `[].data`.
    pub fields: Vec<Option<String>>,
}

/// The type of a variable, a member or a pointer, without its qualifiers and other names.
fn type_of<'u, 'a>(entry: &Entry<'u, 'a>) -> Option<Entry<'u, 'a>> {
    let is_alias = |entry: &Entry<'_, '_>| {
        [DW_TAG_typedef, DW_TAG_const_type, DW_TAG_volatile_type, DW_TAG_restrict_type, DW_TAG_atomic_type]
            .contains(&entry.tag())
    };
    let first = entry.holder_of(DW_AT_type)?.follow(DW_AT_type);
    std::iter::successors(first, |entry| entry.follow(DW_AT_type)).take(MAX_STEPS).find(|entry| !is_alias(entry))
}

fn is_pointer(entry: &Entry<'_, '_>) -> bool {
    [DW_TAG_pointer_type, DW_TAG_reference_type].contains(&entry.tag())
}

fn size_of_type(entry: &Entry<'_, '_>) -> Option<u64> {
    entry.number(DW_AT_byte_size).or(is_pointer(entry).then_some(8)).filter(|&bytes| bytes > 0)
}

fn language(entry: &Entry<'_, '_>) -> Option<DwLang> {
    Some(DwLang(entry.root()?.number(DW_AT_language)? as u16))
}

/// The member around an offset. Of a union there is no telling which is in use.
fn member_at<'u, 'a>(record: &Entry<'u, 'a>, offset: u64) -> Option<(u64, Entry<'u, 'a>)> {
    [DW_TAG_structure_type, DW_TAG_class_type].contains(&record.tag()).then_some(())?;
    let members = record.children().into_iter().filter(|one| [DW_TAG_member, DW_TAG_inheritance].contains(&one.tag()));
    let placed = members.filter_map(|member| Some((member.number(DW_AT_data_member_location)?, member)));
    let size = |member: &Entry<'_, '_>| type_of(member).and_then(|own| size_of_type(&own)).unwrap_or(u64::MAX);
    let around = placed.filter(|(start, member)| offset.checked_sub(*start).is_some_and(|rest| rest < size(member)));
    around.max_by_key(|(start, member)| (*start, size(member)))
}

/// Adds the fields around an offset in a value to `path`. Returns the type that the pointer there points to.
fn follow<'u, 'a>(mut current: Entry<'u, 'a>, mut offset: u64, path: &mut String) -> Option<Entry<'u, 'a>> {
    let text = |entry: &Entry<'_, '_>| entry.text(DW_AT_name).map(|name| String::from_utf8_lossy(name).into_owned());
    for _ in 0..MAX_STEPS {
        if is_pointer(&current) {
            return type_of(&current);
        } else if current.tag() == DW_TAG_array_type {
            current = type_of(&current)?;
            offset %= size_of_type(&current)?;
            *path += "[]";
            continue;
        }
        let (start, member) = member_at(&current, offset)?;
        let name = text(&member);
        // The insides of a standard library's container mean nothing to its user.
        let is_container = language(&current) == Some(DW_LANG_Rust)
            && text(&current).is_some_and(|name| name.contains('<') || name == "String");
        if is_container || name.as_ref().is_some_and(|name| name.starts_with("_M_") || name.starts_with("__")) {
            return None;
        }
        path.extend(name.map(|name| format!(".{name}")));
        current = type_of(&member)?;
        offset -= start;
    }
    None
}

/// The field that a link starts at in a block of some type, and the type that it points to.
fn field_of<'u, 'a>(own: &Entry<'u, 'a>, link: Link, is_block: bool) -> (String, Option<Entry<'u, 'a>>) {
    let is_c = matches!(language(own), Some(DW_LANG_C | DW_LANG_C89 | DW_LANG_C99 | DW_LANG_C11 | DW_LANG_C17));
    let has_open_end = || {
        let last = own.children().into_iter().rfind(|member| member.tag() == DW_TAG_member);
        last.and_then(|last| type_of(&last)).is_some_and(|last| last.tag() == DW_TAG_array_type)
    };
    let element = size_of_type(own).filter(|&size| {
        let least = if is_c || is_pointer(own) { 2 } else { LEAST_ELEMENTS };
        is_block && link.within.is_multiple_of(size) && link.within / size >= least && !has_open_end()
    });
    let mut path = String::from(if element.is_some() { "[]" } else { "" });
    let offset = element.map_or(link.from, |size| link.from % size);
    let target = (offset == 0 || !is_pointer(own)).then(|| follow(own.clone(), offset, &mut path)).flatten();
    (path, target.filter(|_| link.to == 0))
}

fn file_of(entry: &Entry<'_, '_>) -> Option<String> {
    let header = entry.unit.line_program.as_ref()?.header();
    let file = header.file(entry.number(DW_AT_decl_file)?)?;
    let text = |value| Some(entry.unit.attr_string(value).ok()?.to_string_lossy().into_owned());
    let base = entry.unit.comp_dir.map(|folder| folder.to_string_lossy().into_owned());
    let parts = [base, file.directory(header).and_then(text), Some(text(file.path_name())?)];
    Some(std::path::PathBuf::from_iter(parts.into_iter().flatten()).display().to_string())
}

fn describe(holder: &Holder, variable: &Entry<'_, '_>) -> Declaration {
    // By depth, the type of what the parts at that depth are reached from.
    let mut above = vec![type_of(variable)];
    let field = |part: &trace::scan::Part| {
        above.resize(part.depth.min(64) as usize + 1, None);
        let found =
            above[above.len() - 1].as_ref().zip(part.link).map(|(own, link)| field_of(own, link, part.depth > 0));
        let (path, target) = found.unwrap_or_default();
        above.push(target);
        Some(path).filter(|path| !path.is_empty())
    };
    Declaration {
        fields: holder.parts.iter().map(field).collect(),
        file: variable.holder_of(DW_AT_decl_file).and_then(|entry| file_of(&entry)),
        line: variable.holder_of(DW_AT_decl_line).and_then(|entry| entry.number(DW_AT_decl_line)),
    }
}

/// One for each holder. It is empty unless that is a variable of the user's with debug information.
pub fn declarations(search: &Search, holders: &[&Holder]) -> Vec<Declaration> {
    let mut all = vec![Declaration::default(); holders.len()];
    let mut by_module = foldhash::HashMap::<_, BTreeMap<u64, Vec<usize>>>::default();
    for (index, holder) in holders.iter().enumerate() {
        if let Some(variable) = holder.variable.as_ref().filter(|variable| !runtime::has_module(&variable.module)) {
            by_module.entry(&variable.module).or_default().entry(variable.address).or_default().push(index);
        }
    }
    for (module, wanted) in by_module {
        let files = search.files(module);
        let Some(file) = files.dwarf() else { continue };
        dwarf::with_units(&file.elf(), files.shared.as_ref().map(|shared| shared.elf()).as_ref(), |units| {
            for (address, variable) in units.variables(&wanted) {
                wanted[&address].iter().for_each(|&index| all[index] = describe(holders[index], &variable));
            }
        });
    }
    all
}
