//! What the view shows, and how keys change that.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::widgets::TableState;

use super::board::{Board, Order, Query};

/// What is below the chart.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Pane {
    #[default]
    Stacks,
    /// One stack's frames.
    Frames,
    Processes,
    /// The keys, and all warnings.
    Help,
}

#[derive(Default)]
pub struct State {
    pub query: Query,
    /// `None` until the first has come.
    pub board: Option<Board>,
    pub pane: Pane,
    /// Whether keys go to the filter.
    pub is_typing: bool,
    pub stacks: TableState,
    pub processes: TableState,
    /// The first line that is shown of the frames or the help.
    pub scroll: usize,
    /// How many rows the pane had when it was last drawn.
    pub page: usize,
    pub is_done: bool,
}

impl State {
    /// Takes a new board. A cursor that has been moved stays on its stack or process, wherever that is now.
    pub fn show(&mut self, board: Board) {
        let moved = |table: &TableState| table.selected().filter(|&index| index > 0);
        let old = self.board.take().unwrap_or_default();
        let stack = moved(&self.stacks).and_then(|index| old.rows.get(index));
        let process = moved(&self.processes).and_then(|index| old.processes.get(index));
        let stack = stack.and_then(|old| board.rows.iter().position(|row| row.stack == old.stack));
        let process = process.and_then(|old| board.processes.iter().position(|row| row.id == old.id));
        self.stacks.select(stack.or(self.stacks.selected()).or(Some(0)));
        self.processes.select(process.or(self.processes.selected()).or(Some(0)));
        self.board = Some(board);
    }

    fn move_by(&mut self, rows: isize) {
        let Some(board) = &self.board else { return };
        let (table, length) = match self.pane {
            Pane::Stacks => (&mut self.stacks, board.rows.len()),
            Pane::Processes => (&mut self.processes, board.processes.len()),
            Pane::Frames | Pane::Help => return self.scroll = self.scroll.saturating_add_signed(rows),
        };
        table.select(Some(table.selected().unwrap_or(0).saturating_add_signed(rows).min(length.saturating_sub(1))));
    }

    fn go_to(&mut self, pane: Pane) {
        self.pane = if self.pane == pane { Pane::Stacks } else { pane };
        self.query.opened = None;
        self.scroll = 0;
    }

    fn enter(&mut self) {
        let Some(board) = &mut self.board else { return };
        match self.pane {
            Pane::Stacks => {
                let Some(stack) = board.rows.get(self.stacks.selected().unwrap_or(0)).map(|row| row.stack) else {
                    return;
                };
                board.opened = None;
                self.go_to(Pane::Frames);
                self.query.opened = Some(stack);
            }
            Pane::Processes => {
                let row = board.processes.get(self.processes.selected().unwrap_or(0));
                self.query.process = row.and_then(|row| row.id.clone());
                self.change_list();
            }
            Pane::Frames | Pane::Help => self.go_to(Pane::Stacks),
        }
    }

    /// Goes to the top of a list of stacks that is about to be another.
    fn change_list(&mut self) {
        self.go_to(Pane::Stacks);
        self.stacks.select(Some(0));
    }

    /// Undoes one thing that narrows the view.
    fn back(&mut self) {
        match self.pane {
            Pane::Stacks if !self.query.filter.is_empty() => self.query.filter.clear(),
            Pane::Stacks if self.query.since_mark => self.query.since_mark = false,
            Pane::Stacks => self.query.process = None,
            _ => self.go_to(Pane::Stacks),
        }
    }

    fn sort(&mut self, order: Order) {
        self.query.order = order;
        self.change_list();
    }

    fn type_in(&mut self, key: KeyEvent) {
        let filter = &mut self.query.filter;
        match key.code {
            KeyCode::Char('u') if key.modifiers == KeyModifiers::CONTROL => filter.clear(),
            KeyCode::Char('h') if key.modifiers == KeyModifiers::CONTROL => _ = filter.pop(),
            KeyCode::Char(letter) if !key.modifiers.contains(KeyModifiers::CONTROL) => filter.push(letter),
            KeyCode::Backspace => _ = filter.pop(),
            KeyCode::Esc => filter.clear(),
            _ => {}
        }
        self.is_typing = !matches!(key.code, KeyCode::Enter | KeyCode::Esc);
        self.change_list();
    }

    pub fn press(&mut self, key: KeyEvent) {
        let is_control = key.modifiers.contains(KeyModifiers::CONTROL);
        let page = self.page.max(1) as isize;
        let code =
            if let KeyCode::Char(letter) = key.code { KeyCode::Char(letter.to_ascii_lowercase()) } else { key.code };
        match code {
            KeyCode::Char('c') if is_control => self.is_done = true,
            _ if self.is_typing => self.type_in(key),
            _ if is_control => {}
            KeyCode::Char('q') => self.is_done = true,
            KeyCode::Up | KeyCode::Char('k') => self.move_by(-1),
            KeyCode::Down | KeyCode::Char('j') => self.move_by(1),
            KeyCode::PageUp => self.move_by(-page),
            KeyCode::PageDown => self.move_by(page),
            KeyCode::Home => self.move_by(isize::MIN),
            KeyCode::End => self.move_by(isize::MAX),
            KeyCode::Enter | KeyCode::Right => self.enter(),
            KeyCode::Esc | KeyCode::Left => self.back(),
            KeyCode::Char('s') => self.sort(Order::ALL[(self.query.order as usize + 1) % Order::ALL.len()]),
            KeyCode::Char(digit @ '1'..='4') => self.sort(Order::ALL[digit as usize - '1' as usize]),
            KeyCode::Char('/') => {
                self.is_typing = true;
                self.change_list();
            }
            KeyCode::Char('p') => self.go_to(Pane::Processes),
            KeyCode::Char('?' | 'h') | KeyCode::F(1) => self.go_to(Pane::Help),
            KeyCode::Char(' ') => self.query.is_paused ^= true,
            KeyCode::Char('m') => {
                self.query =
                    Query { marks: self.query.marks + 1, since_mark: true, is_paused: false, ..self.query.clone() };
                self.change_list();
            }
            KeyCode::Tab => {
                self.query.space += 1;
                self.change_list();
            }
            _ => {}
        }
    }
}
