//! Memory over time: of the stack that is open, or else of all.

use ratatui::Frame;
use ratatui::layout::{Alignment, Rect};
use ratatui::symbols::Marker;
use ratatui::widgets::{Axis, Chart, Dataset, GraphType};

use super::board::Board;
use super::draw::Palette;
use crate::words::{elapsed, size};

/// A round number of KiB, MiB or larger units that is no less than `bytes`.
fn round_up(bytes: u64) -> u64 {
    let unit = 1 << (bytes.max(1024).ilog2() / 10 * 10);
    let steps = [1, 2, 4, 6, 8, 10, 16, 20, 30, 40, 60, 80, 100, 160, 200, 300, 400, 600, 800, 1024];
    steps.into_iter().map(|step: u64| step.saturating_mul(unit)).find(|&top| top >= bytes).unwrap_or(bytes)
}

pub fn draw(frame: &mut Frame<'_>, area: Rect, board: &Board, palette: &Palette) {
    let course = board.opened.as_ref().map_or(&board.course, |opened| &opened.course);
    let series = |column: usize| Vec::from_iter(course.iter().map(|point| (point[0] as f64, point[column] as f64)));
    let held = series(1);
    let mut resident = series(2);
    resident.retain(|&(_, bytes)| bytes > 0.0);
    let top = round_up(course.iter().map(|&[_, held, resident]| held.max(resident)).max().unwrap_or(0));
    let end_ns = course.iter().map(|&[time_ns, ..]| time_ns).fold(board.time_ns, u64::max).max(1);
    let mark = Vec::from_iter(board.mark_ns.iter().flat_map(|&at| [(at as f64, 0.0), (at as f64, top as f64)]));
    // The lines differ in their marks too, for a terminal without colours.
    let line =
        |points, marker, style| Dataset::default().graph_type(GraphType::Line).data(points).marker(marker).style(style);
    let lines = vec![
        line(&mark, Marker::Custom('|'), palette.warning),
        line(&resident, Marker::Custom('-'), palette.resident),
        line(&held, Marker::Braille, palette.held),
    ];
    let times = [0, end_ns / 2, end_ns].map(elapsed);
    let sizes = [0, top / 2, top].map(|bytes| format!("{:>9}", size(bytes)));
    let chart = Chart::new(lines)
        .legend_position(None)
        .x_axis(
            Axis::default()
                .bounds([0.0, end_ns as f64])
                .labels(times)
                .labels_alignment(Alignment::Right)
                .style(palette.faint),
        )
        .y_axis(Axis::default().bounds([0.0, top as f64]).labels(sizes).style(palette.faint));
    frame.render_widget(chart, area);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_top_of_the_chart_is_a_round_size() {
        let bytes = [0, 1025, 11 << 20, 900 << 20, u64::MAX];
        assert_eq!(bytes.map(round_up), [1024, 2048, 16 << 20, 1 << 30, u64::MAX]);
    }
}
