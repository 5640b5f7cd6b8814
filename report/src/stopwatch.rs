//! Times a call while it is on its thread, and tells how much of that was off the CPU.

use trace::read::{Event, What};

/// The times of an open call.
#[derive(Clone, Copy)]
pub struct Stopwatch {
    since_ns: u64,
    /// The waits that the agent has charged to the call itself.
    waited_ns: u64,
    /// The sums of the calls that it has made.
    inner_ns: u64,
    inner_off_cpu_ns: u64,
}

/// The times of a call, from its entry or resumption until it leaves its thread.
#[derive(Clone, Copy, Default)]
pub struct Lap {
    pub elapsed_ns: u64,
    pub off_cpu_ns: u64,
    /// The part of `off_cpu_ns` that was in none of its callees.
    pub own_off_cpu_ns: u64,
}

impl Stopwatch {
    pub fn start(since_ns: u64) -> Self {
        Self { since_ns, waited_ns: 0, inner_ns: 0, inner_off_cpu_ns: 0 }
    }

    pub fn wait(&mut self, nanoseconds: u64) {
        self.waited_ns = self.waited_ns.saturating_add(nanoseconds);
    }

    /// Ends the lap, and adds it to the caller's stopwatch.
    #[inline(always)]
    pub fn stop(self, time_ns: u64, caller: Option<&mut Self>) -> Lap {
        let elapsed_ns = time_ns - self.since_ns;
        // A reading also finds the brief waits of the calls just before it.
        let own_off_cpu_ns = self.waited_ns.min(elapsed_ns - self.inner_ns);
        let off_cpu_ns = own_off_cpu_ns + self.inner_off_cpu_ns;
        if let Some(caller) = caller {
            caller.inner_ns += elapsed_ns;
            caller.inner_off_cpu_ns += off_cpu_ns;
        }
        Lap { elapsed_ns, off_cpu_ns, own_off_cpu_ns }
    }
}

/// A stopwatch for each open call, by [`Event::track`].
#[derive(Default)]
pub struct Stopwatches(Vec<Vec<Stopwatch>>);

impl Stopwatches {
    /// How many calls are open on a track.
    pub fn depth(&self, track: usize) -> usize {
        self.0.get(track).map_or(0, Vec::len)
    }

    /// Follows an event. Returns the lap of the call that it takes off its thread, and zeros for any other event.
    pub fn observe(&mut self, event: &Event<'_>) -> Lap {
        self.0.resize_with(self.0.len().max(event.track + 1), Vec::new);
        let open = &mut self.0[event.track];
        match event.what {
            What::Enter { .. } => open.push(Stopwatch::start(event.time_ns)),
            What::OffCpu(nanoseconds) => open.last_mut().into_iter().for_each(|watch| watch.wait(nanoseconds)),
            What::Leave { .. } => {
                return open.pop().map_or(Lap::default(), |watch| watch.stop(event.time_ns, open.last_mut()));
            }
            _ => {}
        }
        Lap::default()
    }
}
