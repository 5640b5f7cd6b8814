//! `inject-report --serve`: the page, pprof's profiles and Prometheus's `metrics` of a trace that is being written.
//!
//! Each connection has a thread, which checks the request and finds its `route`. One thread follows the trace and makes
//! all the answers.

mod address;
mod metrics;
mod route;

use std::io::{self, BufWriter, Write};
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use oxhttp::model::StatusCode;

pub use self::address::Address;
use self::route::{Endpoint, Refusal};
use crate::Filter;
use crate::follow::{Follower, Snapshot};
use crate::formats::{Options, Out, html, pprof};
use crate::summary::{Selection, Totals};
use crate::sums::Sums;

const MAX_CONNECTIONS: usize = 64;
/// A connection that is silent for this long is closed.
const TIMEOUT: Duration = Duration::from_secs(30);
/// How often a free port is picked anew, if another program takes it first.
const BIND_ATTEMPTS: usize = 5;

/// What a connection's thread asks of the follower's.
struct Question {
    endpoint: Endpoint,
    reply: Sender<Result<Vec<u8>, Refusal>>,
}

/// A server that is listening.
pub struct Server {
    trace: PathBuf,
    filter: Filter,
    follower: Follower,
    questions: Receiver<Question>,
    bound: SocketAddr,
}

fn listen(address: &Address, questions: &Sender<Question>) -> io::Result<SocketAddr> {
    // The HTTP library does not tell which port it has got, so that is found out first.
    let bound = TcpListener::bind(&address.resolve()?[..])?.local_addr()?;
    let hosts = address.hosts(bound.ip());
    let questions = questions.clone();
    let server = oxhttp::Server::new(move |request| {
        route::respond(request, &hosts, |endpoint| {
            let (reply, answer) = mpsc::channel();
            let _ = questions.send(Question { endpoint, reply });
            answer
                .recv()
                .unwrap_or_else(|_| Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping")))
        })
    });
    server.bind(bound).with_global_timeout(TIMEOUT).with_max_concurrent_connections(MAX_CONNECTIONS).spawn()?;
    Ok(bound)
}

/// A profile of one space. While processes run, only what those hold is in use.
fn profile(snapshot: &Snapshot, sums: &Sums<'_>, space: &str, default_type: &str, out: &mut Out<'_>) -> io::Result<()> {
    let summary = &snapshot.summary;
    let held = snapshot.activity(&Selection { space, process: None, since_mark: false, with_left: !summary.running });
    let ledgers = summary.spaces().into_iter().filter(|&(name, _)| name == space);
    let rows = ledgers.flat_map(|(name, ledger)| ledger.stacks().map(move |(stack, totals)| (name, stack, totals)));
    let rows = rows.map(|(name, stack, totals)| {
        let now = held.get(&stack).copied().unwrap_or_default();
        (name, stack, Totals { leaked_bytes: now.bytes, leaked_blocks: now.blocks, ..totals })
    });
    pprof::write_heap_profile(sums, rows, default_type, out)
}

fn answer(snapshot: &Snapshot, sums: &Sums<'_>, origin: &html::Origin<'_>, endpoint: &Endpoint) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    let mut out: Out<'_> = BufWriter::new(Box::new(&mut body));
    match endpoint {
        Endpoint::Page => html::write(sums, origin, &mut out),
        Endpoint::Profile { space, default_type } => profile(snapshot, sums, space, default_type, &mut out),
        Endpoint::Metrics => metrics::write(snapshot, &mut out),
    }?;
    out.flush()?;
    drop(out);
    Ok(body)
}

impl Server {
    /// Opens the trace, and listens. Only the processes and ranks of the `filter` count.
    pub fn start(trace: &Path, filter: Filter, address: &Address) -> io::Result<Self> {
        let follower = Follower::open(trace, filter.clone())?;
        let (sender, questions) = mpsc::channel();
        let mut attempts = (0..BIND_ATTEMPTS).map(|_| listen(address, &sender));
        let bound = attempts.find(Result::is_ok).unwrap_or_else(|| listen(address, &sender));
        let bound = bound.map_err(|error| io::Error::other(format!("cannot listen on {address}: {error}")))?;
        Ok(Self { trace: trace.into(), filter, follower, questions, bound })
    }

    /// The address that it is bound to.
    pub fn address(&self) -> SocketAddr {
        self.bound
    }

    /// Follows the trace and answers requests, until the process is ended.
    pub fn run(mut self, options: &Options) -> ! {
        let origin = html::Origin { trace: &self.trace, filter: &self.filter, view: None, old: None };
        loop {
            let pause = self.follower.advance();
            let Ok(first) = self.questions.recv_timeout(pause) else { continue };
            self.follower.catch_up();
            self.follower.refresh();
            for Question { endpoint, reply } in Vec::from_iter([first].into_iter().chain(self.questions.try_iter())) {
                let body = self.follower.with_sums(options, |snapshot, sums| match snapshot.summary.is_catching_up {
                    // A scraper would take the figures of an earlier time for those of now.
                    true => Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, snapshot.progress())),
                    false => answer(snapshot, sums, &origin, &endpoint)
                        .map_err(|error| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
                });
                let _ = reply.send(body);
            }
        }
    }
}
