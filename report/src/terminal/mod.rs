//! `inject-report --live`: a view in the terminal of a trace that is being written.
//!
//! One thread follows the trace, and makes a `board` of figures and names for the current query. The other has the
//! `state` that the keys change, and has `draw` and `chart` show the latest board. So keys never wait for the trace.

mod board;
mod chart;
mod draw;
mod state;

use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyEventKind};

use self::board::{Board, Query};
use self::draw::Palette;
use self::state::State;
use crate::Filter;
use crate::follow::Follower;
use crate::formats::Options;

/// The figures are renewed this often, unless that would take more than a `REFRESH_SHARE` of the time.
const REFRESH_INTERVAL: Duration = Duration::from_millis(500);
const REFRESH_SHARE: u32 = 10;
/// How long to wait for a key, before looking for a new board.
const KEY_WAIT: Duration = Duration::from_millis(40);

/// Fails, with the reason, if there is no terminal to show the view on.
pub fn check() -> io::Result<()> {
    if !io::stdin().is_terminal() || !io::stdout().is_terminal() {
        return Err(io::Error::other("--live needs a terminal as its input and output; --serve needs none"));
    }
    if std::env::var_os("TERM").is_some_and(|name| name == "dumb") {
        return Err(io::Error::other("--live needs a terminal that can move the cursor, and TERM is dumb"));
    }
    Ok(())
}

/// Sends a board for each new query, and whenever the figures are due. It ends when the queries do.
fn follow(mut follower: Follower, options: &Options, queries: &Receiver<Query>, boards: &Sender<Board>) {
    let mut query = Query::default();
    let mut is_new = false;
    let mut due = Instant::now();
    loop {
        let pause = follower.advance();
        let start = Instant::now();
        let is_due = start >= due && !query.is_paused;
        if is_due {
            follower.refresh();
        }
        if is_due || is_new {
            let _ = boards.send(follower.with_sums(options, |snapshot, sums| Board::of(snapshot, sums, &query)));
        }
        if is_due {
            due = Instant::now() + REFRESH_INTERVAL.max(start.elapsed() * REFRESH_SHARE);
        }
        is_new = match queries.recv_timeout(pause) {
            Ok(first) => {
                let latest = queries.try_iter().last().unwrap_or(first);
                if latest.marks != query.marks {
                    follower.mark();
                    due = Instant::now();
                }
                query = latest;
                true
            }
            Err(RecvTimeoutError::Timeout) => false,
            Err(RecvTimeoutError::Disconnected) => return,
        };
    }
}

fn interact(
    terminal: &mut DefaultTerminal,
    queries: Sender<Query>,
    boards: &Receiver<Board>,
    must_stop: &dyn Fn() -> bool,
) -> io::Result<()> {
    let palette = Palette::of_environment();
    let mut state = State::default();
    let mut must_draw = true;
    while !state.is_done && !must_stop() {
        match boards.try_recv() {
            Ok(board) => state.show(boards.try_iter().last().unwrap_or(board)),
            Err(mpsc::TryRecvError::Disconnected) => return Err(io::Error::other("the trace's reader has failed")),
            // The size is asked for, because the caller may have blocked SIGWINCH.
            Err(_) if !must_draw && terminal.size()? == terminal.get_frame().area().as_size() => {
                let before = state.query.clone();
                if event::poll(KEY_WAIT)? {
                    if let Event::Key(key) = event::read()?
                        && key.kind != KeyEventKind::Release
                    {
                        state.press(key);
                    }
                    must_draw = true;
                }
                if state.query != before {
                    let _ = queries.send(state.query.clone());
                }
                continue;
            }
            Err(_) => {}
        }
        terminal.draw(|frame| draw::screen(frame, &mut state, &palette))?;
        must_draw = false;
    }
    Ok(())
}

/// Shows a trace until the user leaves the view, or until `must_stop`. The terminal is then as it was.
///
/// Only the processes and ranks of the `filter` count. Nothing else may write to the terminal meanwhile.
pub fn show(trace: &Path, filter: Filter, options: &Options, must_stop: &dyn Fn() -> bool) -> io::Result<()> {
    Follower::open(trace, filter.clone())?;
    check()?;
    let (queries, to_answer) = mpsc::channel();
    let (answers, boards) = mpsc::channel();
    std::thread::scope(|scope| {
        let reader = std::thread::Builder::new().name("inject-follow".into()).spawn_scoped(scope, move || {
            Follower::open(trace, filter).map(|follower| follow(follower, options, &to_answer, &answers))
        })?;
        let shown = ratatui::try_init().and_then(|mut terminal| interact(&mut terminal, queries, &boards, must_stop));
        let restored = ratatui::try_restore();
        reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(shown).and(restored)
    })
}
