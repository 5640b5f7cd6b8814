//! Lays the screen out: the totals, the chart, a pane, and the keys.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Cell, HighlightSpacing, Paragraph, Row, Table, TableState, Wrap};

use super::board::{Board, Order, Query};
use super::chart;
use super::state::{Pane, State};
use crate::summary::Activity;
use crate::words::{count, elapsed, number, printable, size};

const KEYS: [(&str, &str); 11] = [
    ("Up Down", "Move; also j, k, Page Up, Page Down, Home and End"),
    ("Enter", "Open the stack, or pick the process"),
    ("s, 1-4", "Sort by bytes held, blocks, growth or rate of allocation"),
    ("/", "Only the stacks with some text in a function, file or module"),
    ("m", "Mark now: only what is allocated from now on, and still held"),
    ("p", "Pick a process"),
    ("Tab", "The next kind of memory"),
    ("Space", "Pause the view; the recording goes on"),
    ("Esc", "Go back, or clear the filter, the mark and the process in turn"),
    ("?", "This help, and the warnings"),
    ("q", "Leave"),
];
/// A screen with fewer rows has no chart.
const ROWS_FOR_CHART: u16 = 18;

pub struct Palette {
    pub held: Style,
    pub resident: Style,
    pub warning: Style,
    pub faint: Style,
    pub strong: Style,
}

impl Palette {
    /// It has no colours if `NO_COLOR` says so.
    pub fn of_environment() -> Self {
        let has_colours = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let coloured = |colour| if has_colours { Style::new().fg(colour) } else { Style::new() };
        Self {
            held: coloured(Color::Cyan),
            resident: coloured(Color::Magenta),
            warning: coloured(Color::Yellow).bold(),
            faint: Style::new().dim(),
            strong: Style::new().bold(),
        }
    }
}

/// "950", "12.5k", "3.1M".
fn rate(per_second: f64) -> String {
    match per_second {
        0.0 => "0".into(),
        ..9.95 => format!("{per_second:.1}"),
        ..999.5 => format!("{per_second:.0}"),
        ..999_950.0 => format!("{:.1}k", per_second / 1e3),
        _ => format!("{:.1}M", per_second / 1e6),
    }
}

fn growth(per_second: f64) -> String {
    match per_second.abs().round() as u64 {
        0 => "0".into(),
        bytes => format!("{}{}/s", if per_second < 0.0 { '-' } else { '+' }, size(bytes)),
    }
}

fn title(frame: &mut Frame<'_>, area: Rect, board: &Board, query: &Query, palette: &Palette) {
    let paused = if query.is_paused { " PAUSED" } else { "" };
    let status = Line::from_iter([
        Span::styled(paused, palette.warning),
        Span::raw(format!(" {}, {}, {}", board.scope, board.state, elapsed(board.time_ns))),
    ]);
    let [left, right] =
        Layout::horizontal([Constraint::Fill(1), Constraint::Length(status.width() as u16)]).areas(area);
    frame.render_widget(Line::styled(&board.command, palette.strong), left);
    frame.render_widget(status, right);
}

fn totals<'a>(board: &Board, query: &Query, palette: &Palette) -> Vec<Line<'a>> {
    let Activity { bytes, blocks, growth_per_second, allocations_per_second, bytes_per_second } = board.total;
    let which = match (query.filter.trim().is_empty(), board.mark_ns) {
        (true, _) if !query.since_mark => format!("peak {}", size(board.peak_bytes)),
        (true, Some(mark_ns)) => format!("since the mark at {}", elapsed(mark_ns)),
        (true, None) => "since the mark".into(),
        (false, _) => if query.since_mark { "filtered, since the mark" } else { "filtered" }.into(),
    };
    let held = [
        Span::styled(format!("⠒⠒ {:<6} {:>10}", board.space, size(bytes)), palette.held.bold()),
        Span::raw(format!(" in {}, {which}", count(blocks, "block"))),
        Span::raw(if growth(growth_per_second) == "0" {
            String::new()
        } else {
            format!(", {}", growth(growth_per_second))
        }),
    ];
    let resident = board.resident_bytes.map_or("-".into(), size);
    let flow = [
        Span::styled(format!("-- RSS    {resident:>10}"), palette.resident.bold()),
        Span::raw(format!(
            "    allocating {}/s in {} blocks/s",
            size(bytes_per_second as u64),
            rate(allocations_per_second)
        )),
    ];
    vec![Line::from_iter(held), Line::from_iter(flow)]
}

fn right<'a>(text: String) -> Cell<'a> {
    Line::from(text).right_aligned().into()
}

fn table<'a>(frame: &mut Frame<'_>, area: Rect, table: Table<'a>, heading: Row<'a>, state: &mut TableState) {
    let table = table.header(heading.style(Style::new().reversed())).highlight_spacing(HighlightSpacing::Always);
    frame.render_stateful_widget(table.highlight_symbol(">").row_highlight_style(Style::new().bold()), area, state);
}

fn stacks(frame: &mut Frame<'_>, area: Rect, board: &Board, order: Order, state: &mut TableState, palette: &Palette) {
    let names = Order::ALL.into_iter().zip(["held", "blocks", "growth", "allocs/s"]);
    let names = names.map(|(column, name)| right(format!("{}{name}", if column == order { "▾" } else { "" })));
    let listed = if board.stacks > board.rows.len() { format!("top {} of ", board.rows.len()) } else { String::new() };
    let heading = Row::new(names.chain([format!(" {listed}{}", count(board.stacks as u64, "stack")).into()]));
    let rows = board.rows.iter().map(|row| {
        let activity = &row.activity;
        let blocks = if activity.blocks < 1_000_000 { number(activity.blocks) } else { rate(activity.blocks as f64) };
        let name = [
            Span::raw(" "),
            Span::styled(&row.function, palette.held),
            Span::raw(&row.place),
            Span::styled(&row.callers, palette.faint),
        ];
        let figures =
            [size(activity.bytes), blocks, growth(activity.growth_per_second), rate(activity.allocations_per_second)];
        Row::new(figures.map(right).into_iter().chain([Line::from_iter(name).into()]))
    });
    let widths = [10, 7, 13, 9].map(Constraint::Length).into_iter().chain([Constraint::Fill(1)]);
    table(frame, area, Table::new(rows, widths), heading, state);
    if board.rows.is_empty() {
        let [_, below] = Layout::vertical([Constraint::Length(2), Constraint::Fill(1)]).areas(area);
        frame.render_widget(Paragraph::new(&*board.excuse).centered().wrap(Wrap { trim: true }), below);
    }
}

fn processes(frame: &mut Frame<'_>, area: Rect, board: &Board, state: &mut TableState) {
    let row = |[pid, held, resident, state, command]: [String; 5]| {
        Row::new([right(pid), right(held), right(resident), format!(" {state}").into(), command.into()])
    };
    let rows = board.processes.iter().map(|process| {
        let resident = process.resident_bytes.map_or("-".into(), size);
        row([process.pid.clone(), size(process.held_bytes), resident, process.state.clone(), process.command.clone()])
    });
    let widths = [8, 10, 10, 18].map(Constraint::Length).into_iter().chain([Constraint::Fill(1)]);
    let heading = row(["pid", board.space, "RSS", "state", "command"].map(Into::into));
    table(frame, area, Table::new(rows, widths), heading, state);
}

/// A heading, and lines that wrap and scroll.
fn page(frame: &mut Frame<'_>, area: Rect, heading: String, lines: Vec<Line<'_>>, scroll: &mut usize) {
    let [top, rest] = Layout::vertical([Constraint::Length(1), Constraint::Fill(1)]).areas(area);
    // Wrapping at spaces takes at most twice the rows that cutting would.
    let rows = |line: &Line<'_>| 2 * line.width().div_ceil(rest.width.max(1).into()).max(1) - 1;
    let hidden = (0..lines.len()).find(|&first| lines[first..].iter().map(rows).sum::<usize>() <= rest.height.into());
    *scroll = (*scroll).min(hidden.unwrap_or(lines.len().saturating_sub(1)));
    frame.render_widget(Line::styled(heading, Style::new().reversed()), top);
    frame.render_widget(Paragraph::new(lines[*scroll..].to_vec()).wrap(Wrap { trim: false }), rest);
}

fn frames(frame: &mut Frame<'_>, area: Rect, board: &Board, scroll: &mut usize, palette: &Palette) {
    let Some(opened) = &board.opened else { return };
    let Activity { bytes, blocks, growth_per_second, allocations_per_second, .. } = opened.activity;
    let held = format!("{} in {}", size(bytes), count(blocks, "block"));
    let heading = format!(" {held}, growth {}, {} allocs/s", growth(growth_per_second), rate(allocations_per_second));
    let lines = opened.frames.iter().enumerate().map(|(depth, (text, is_runtime))| {
        Line::styled(format!("{depth:>3} {text}"), if *is_runtime { palette.faint } else { Style::new() })
    });
    page(frame, area, heading, lines.collect(), scroll);
}

fn help(frame: &mut Frame<'_>, area: Rect, board: &Board, scroll: &mut usize, palette: &Palette) {
    let warnings = board.warnings.iter().map(|warning| Line::styled(format!(" warning: {warning}"), palette.warning));
    let keys =
        KEYS.map(|(key, text)| Line::from_iter([Span::styled(format!(" {key:<9}"), palette.strong), text.into()]));
    page(frame, area, " Help".into(), warnings.chain(keys).collect(), scroll);
}

fn footer<'a>(state: &State, palette: &Palette) -> Line<'a> {
    let filter = printable(&state.query.filter);
    let keys: &[[&str; 2]] = match state.pane {
        _ if state.is_typing => return Line::from(format!("/{filter}")),
        Pane::Stacks if !filter.is_empty() => &[["Esc", "clear"], ["Enter", "open"], ["?", "help"], ["q", "quit"]],
        Pane::Stacks => &[
            ["Enter", "open"],
            ["s", "sort"],
            ["/", "filter"],
            ["m", "mark"],
            ["p", "process"],
            ["Space", "pause"],
            ["?", "help"],
            ["q", "quit"],
        ],
        Pane::Processes => &[["Enter", "pick"], ["Esc", "back"], ["q", "quit"]],
        Pane::Frames | Pane::Help => &[["Up Down", "scroll"], ["Esc", "back"], ["q", "quit"]],
    };
    let filter = (!filter.is_empty()).then(|| Span::styled(format!("/{filter}  "), palette.warning));
    let keys = keys.iter().flat_map(|[key, verb]| [Span::styled(*key, palette.strong), format!(" {verb}  ").into()]);
    Line::from_iter(filter.into_iter().chain(keys))
}

pub fn screen(frame: &mut Frame<'_>, state: &mut State, palette: &Palette) {
    let Some(board) = &state.board else { return frame.render_widget("Reading the trace. q leaves.", frame.area()) };
    let height = frame.area().height;
    let chart_rows = match state.pane {
        _ if height < ROWS_FOR_CHART => 0,
        Pane::Stacks | Pane::Processes => (height / 8 * 3).min(18),
        Pane::Frames => (height / 4).min(12),
        Pane::Help => 0,
    };
    let rows = [1, 2, chart_rows, 0, (!board.warnings.is_empty()).into(), 1];
    let mut constraints = rows.map(Constraint::Length);
    constraints[3] = Constraint::Fill(1);
    let [top, figures, graph, pane, warning, bottom] = Layout::vertical(constraints).areas(frame.area());

    title(frame, top, board, &state.query, palette);
    frame.render_widget(Paragraph::new(totals(board, &state.query, palette)), figures);
    chart::draw(frame, graph, board, palette);
    state.page = pane.height.saturating_sub(1).into();
    match state.pane {
        Pane::Stacks => stacks(frame, pane, board, state.query.order, &mut state.stacks, palette),
        Pane::Frames => frames(frame, pane, board, &mut state.scroll, palette),
        Pane::Processes => processes(frame, pane, board, &mut state.processes),
        Pane::Help => help(frame, pane, board, &mut state.scroll, palette),
    }
    if let [first, others @ ..] = &board.warnings[..] {
        let kind = if board.is_incomplete { "incomplete" } else { "warning" };
        let more = if others.is_empty() { String::new() } else { format!(" (1 of {}, see ?)", others.len() + 1) };
        frame.render_widget(Line::styled(format!("{kind}{more}: {first}"), palette.warning), warning);
    }
    let footer = footer(state, palette);
    if state.is_typing {
        frame.set_cursor_position((bottom.x + (footer.width() as u16).min(bottom.width.saturating_sub(1)), bottom.y));
    }
    frame.render_widget(footer, bottom);
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::super::board::{Opened, Row};
    use super::*;
    use crate::stacks::Stack;

    #[test]
    fn every_pane_can_be_drawn_at_any_size() {
        let activity = Activity { bytes: u64::MAX, blocks: u64::MAX, growth_per_second: -1e30, ..Activity::default() };
        let row = Row { stack: Stack(1), activity, function: "表".repeat(90), place: "".into(), callers: "".into() };
        let mut state = State::default();
        state.show(Board {
            rows: vec![row],
            course: vec![[0, 0, 0], [u64::MAX; 3]],
            mark_ns: Some(5),
            warnings: vec!["w".repeat(300)],
            opened: Some(Opened { activity, frames: vec![("f ".repeat(200), false); 3], course: Vec::new() }),
            ..Board::default()
        });
        for (width, height) in [(0, 0), (1, 1), (3, 30), (12, 18), (200, 2), (80, 24)] {
            let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
            for pane in [Pane::Frames, Pane::Processes, Pane::Help, Pane::Stacks] {
                state.pane = pane;
                state.scroll = usize::MAX;
                terminal.draw(|frame| screen(frame, &mut state, &Palette::of_environment())).unwrap();
            }
            assert!(width != 80 || terminal.backend().to_string().contains("16.0 EiB"), "{}", terminal.backend());
        }
    }
}
