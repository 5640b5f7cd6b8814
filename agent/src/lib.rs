//! The agent: it hooks the process that it is loaded into, and records what happens there.
//! [`preload!`] makes `libagent.so` of it. The rest of its Rust API is internal to inject.
//!
//! `start` sets everything up. The sources of events are `heap`, `mapping`, `modules` and `process`;
//! `system_calls` routes patched sites to the last three.
//!
//! A hook takes its `thread`'s lane from `recording`, names its call `stack`, and pushes a record.
//! That path takes no lock and makes no system call. All else is done through `state::with`: under
//! one lock, on the agent's own stack and `memory`, with signals blocked.

mod arch;
mod calls;
mod environment;
mod heap;
mod mapping;
mod memory;
mod modules;
mod process;
mod recording;
mod shelter;
mod stack;
mod start;
mod state;
mod system_calls;
mod table;
mod thread;

#[doc(hidden)]
pub use {memory::Allocator, start::before_constructors};

/// Makes the calling `cdylib` an agent to preload. Link it with `-z initfirst`.
#[macro_export]
macro_rules! preload {
    () => {
        #[global_allocator]
        static ALLOCATOR: $crate::Allocator = $crate::Allocator;

        $crate::private_string_functions!();

        // A private unwinder: loading the system's libgcc_s would shut out a newer one that the program brings.
        #[link(name = "gcc_eh", kind = "static", modifiers = "-bundle,+whole-archive")]
        unsafe extern "C" {}

        #[used]
        #[unsafe(link_section = ".init_array")]
        static CONSTRUCTOR: extern "C" fn() = $crate::before_constructors;

        /// Nearly every library calls this, if it exists, just before its constructors.
        #[unsafe(no_mangle)]
        pub extern "C" fn __gmon_start__() {
            $crate::before_constructors();
        }

        /// AddressSanitizer refuses to run behind another library, lest that hide its `malloc`. This one does not.
        #[unsafe(no_mangle)]
        pub extern "C" fn __asan_default_options() -> *const ::core::ffi::c_char {
            c"verify_asan_link_order=0".as_ptr()
        }
    };
}
