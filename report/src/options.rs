//! What the user has asked of a report.

use crate::{Budget, Direction, Frames, Measure, Search, Suppressions};

/// The options of a report. A format uses those that apply to it.
pub struct Options {
    /// How many call stacks to list for each measure. Four times as many functions are listed.
    pub top: usize,
    /// Whether events carry their stacks.
    pub stacks: bool,
    /// Whether text has a line for each frame, from the user's innermost to their outermost.
    pub full_stacks: bool,
    /// Which frames a stack shows.
    pub frames: Frames,
    /// The kinds of memory to show stacks of. If there is none, the format chooses.
    pub spaces: Vec<&'static str>,
    /// The one measure to show.
    pub by: Option<Measure>,
    /// Whether to show the time of calls, in place of memory.
    pub by_time: bool,
    /// Whether to show stacks as a tree.
    pub tree: Option<Direction>,
    /// The limits to check.
    pub budget: Budget,
    /// The leaks to ignore.
    pub suppressions: Suppressions,
    /// Where to find symbols.
    pub search: Search,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            top: 5,
            stacks: false,
            full_stacks: false,
            frames: Frames::default(),
            spaces: Vec::new(),
            by: None,
            by_time: false,
            tree: None,
            budget: Budget::default(),
            suppressions: Suppressions::default(),
            search: Search::default(),
        }
    }
}
