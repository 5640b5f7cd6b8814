//! Which functions the `-F` globs hooked, which they could not, which globs matched nothing, and the agent's other remarks.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use trace::message::Unhooked;
use trace::read::{Image, What};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Coverage {
    /// How many functions are recorded in each module.
    modules: BTreeMap<String, u32>,
    pub unhooked: BTreeSet<Unhooked>,
    /// The globs that matched a function.
    matched: BTreeSet<String>,
    remarks: BTreeSet<String>,
}

impl Coverage {
    pub fn observe(&mut self, image: &Image, what: &What<'_>) {
        match *what {
            What::Hooked(hooked) => {
                let most = self.modules.entry(hooked.module.clone()).or_default();
                *most = hooked.functions.max(*most);
                let globs = hooked.globs.iter().filter_map(|&place| image.info.function_globs.get(place as usize));
                self.matched.extend(globs.cloned());
            }
            What::Unhooked(unhooked) => _ = self.unhooked.insert(unhooked.clone()),
            What::Remark(remark) => _ = self.remarks.insert(remark.into()),
            _ => {}
        }
    }

    pub fn absorb(&mut self, other: Self) {
        for (module, functions) in other.modules {
            let most = self.modules.entry(module).or_default();
            *most = functions.max(*most);
        }
        self.unhooked.extend(other.unhooked);
        self.matched.extend(other.matched);
        self.remarks.extend(other.remarks);
    }

    pub fn hooked(&self) -> u64 {
        self.modules.values().copied().map(u64::from).sum()
    }

    /// A warning for each glob that matched nothing in any process, and for each remark.
    pub fn warnings(&self, images: &[Image]) -> Vec<String> {
        let globs = BTreeSet::from_iter(images.iter().flat_map(|image| &image.info.function_globs));
        let warning = |glob: &String| {
            let hint = if glob.contains('!') { "" } else { "; for those within a library, write MODULE!GLOB" };
            format!("no function matches {glob:?}{hint}")
        };
        let unmatched = globs.into_iter().filter(|&glob| !self.matched.contains(glob)).map(warning);
        unmatched.chain(self.remarks.iter().cloned()).collect()
    }
}
