//! Facts about this build and this machine.

use std::ffi::CStr;
use std::hint::black_box;
use std::time::Duration;

use serde_json::{Value, json};
use trace::clock::{self, Clock};

use crate::probes;

fn clock_facts() -> Value {
    const READS: u32 = 100_000;
    let clock = if clock::counter_is_reliable() { Clock::Counter } else { Clock::System };
    let first = clock.sample();
    let mut previous = clock.now();
    let mut least_step = u64::MAX;
    for _ in 0..READS {
        let now = black_box(clock.now());
        if now > previous {
            least_step = least_step.min(now - previous);
        }
        previous = now;
    }
    let cost_ns = (clock::monotonic_ns() - first.monotonic_ns) as f64 / f64::from(READS);
    std::thread::sleep(Duration::from_millis(10));
    let last = clock.sample();
    let hertz = (last.stamp - first.stamp) as f64 / (last.monotonic_ns - first.monotonic_ns) as f64 * 1e9;
    let rounded = |value: f64| (value * 100.0).round() / 100.0;
    json!({
        "source": if clock == Clock::Counter { "the CPU's counter" } else { "CLOCK_MONOTONIC: the kernel does not keep time by the CPU's counter" },
        "rate_hz": hertz as u64,
        "resolution_ns": rounded(1e9 / hertz),
        "least_step_ns": rounded(least_step as f64 * 1e9 / hertz),
        "cost_ns": rounded(cost_ns),
    })
}

pub fn facts() -> Value {
    let names = rustix::system::uname();
    let memory = rustix::system::sysinfo();
    // SAFETY: `gnu_get_libc_version` returns a static C string.
    let libc = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) };
    json!({
        "build": {
            "version": env!("CARGO_PKG_VERSION"),
            "commit": env!("BUILD_COMMIT"),
            "compiler": env!("BUILD_COMPILER"),
            "target": env!("BUILD_TARGET"),
            "trace_format": trace::FORMAT_VERSION,
            "features": ["heap", "map", "module", "gpu", "functions", "subscribers", "sampling", "aggregation", "backtraces"],
            "report_formats": Value::from_iter(report::formats::FORMATS.iter().map(|format| format.name)),
        },
        "system": {
            "host": names.nodename().to_string_lossy(),
            "libc": format!("glibc {}", libc.to_string_lossy()),
            "kernel": names.release().to_string_lossy(),
            "page_size": hook::page_size(),
            "cpus": std::thread::available_parallelism().map_or(1, usize::from),
            "memory_bytes": memory.totalram * u64::from(memory.mem_unit),
        },
        "mechanisms": probes::mechanisms(),
        "events": probes::events(),
        "clock": clock_facts(),
    })
}
