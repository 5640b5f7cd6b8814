//! Temporary.
use super::entries::Dwarf;
use crate::record::modules::LoadedModule;
pub fn with_dwarf(_: &LoadedModule, _: impl FnOnce(&Dwarf<'_>)) -> Option<()> { None }
