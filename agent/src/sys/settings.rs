//! The settings of this process. They are fixed before the first hook is installed.

use std::sync::OnceLock;

use protocol::settings::Settings;

static SETTINGS: OnceLock<Settings> = OnceLock::new();

/// The settings, or `None` if the agent has not started.
#[inline(always)]
pub fn settings() -> Option<&'static Settings> {
    SETTINGS.get()
}

/// Fixes the settings to what `read` returns, unless they are fixed already.
pub fn get_or_init(read: impl FnOnce() -> Settings) -> &'static Settings {
    SETTINGS.get_or_init(read)
}
