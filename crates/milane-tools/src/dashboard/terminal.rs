//! The dashboard on a terminal. It draws on standard error, which leaves standard output to results.

use std::io::{self, BufWriter};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::crossterm::{cursor, execute, terminal};

use super::view::View;
use super::{Dashboard, ZOOMS};

/// How often keys and `close` are looked at, and how often a replay moves.
const TICK: Duration = Duration::from_millis(50);
const REFRESH: Duration = Duration::from_millis(500);
/// How many moves cross a run, in a replay and with an arrow key.
const REPLAY_MOVES: usize = 200;
const ARROW_MOVES: usize = 50;

/// Why the dashboard closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The user pressed `q`, or the caller asked.
    Closed,
    /// The user pressed Ctrl-C.
    Interrupted,
}

/// Gives the terminal back as it was when dropped, so also after an error or a panic.
struct Screen;

impl Screen {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self;
        execute!(io::stderr(), terminal::EnterAlternateScreen)?;
        Ok(screen)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(io::stderr(), terminal::LeaveAlternateScreen, cursor::Show);
        let _ = terminal::disable_raw_mode();
    }
}

/// Keys and resizes, for as long as `wanted` lives. They are read on a thread that nobody waits
/// for, since a read from a terminal that has gone away never returns.
fn listen(wanted: Weak<()>) -> Receiver<io::Result<Event>> {
    let (sender, receiver) = mpsc::sync_channel(0);
    thread::spawn(move || {
        while wanted.strong_count() > 0 {
            if let Some(event) = event::poll(TICK)
                .and_then(|it| it.then(event::read).transpose())
                .transpose()
            {
                let _ = sender.send(event);
            }
        }
    });
    receiver
}

impl Dashboard {
    /// Takes over the terminal until the user leaves or `close` is set. `leaving` tells the user
    /// what `q` and Ctrl-C do.
    pub fn show(&mut self, leaving: &str, close: &AtomicBool) -> io::Result<Exit> {
        let _screen = Screen::enter()?;
        // Dropping it would print, and so panic, if the terminal has gone away.
        let mut terminal = std::mem::ManuallyDrop::new(Terminal::new(CrosstermBackend::new(
            BufWriter::new(io::stderr()),
        ))?);
        let choosing = if self.runs.len() > 1 {
            "tab next run  "
        } else {
            ""
        };
        let keys = format!("{leaving}  {choosing}←→ seek  space replay  z zoom");
        let wanted = Arc::new(());
        let events = listen(Arc::downgrade(&wanted));
        let mut drawn: Option<Instant> = None;
        while !close.load(Ordering::Relaxed) {
            if self.is_playing {
                self.move_by(1, REPLAY_MOVES);
                (self.is_playing, drawn) = (self.cursor.is_some(), None);
            }
            if drawn.is_none_or(|it| it.elapsed() >= REFRESH) {
                self.refresh();
                terminal.draw(|frame| frame.render_widget(View::new(self, &keys), frame.area()))?;
                drawn = Some(Instant::now());
            }
            if let Ok(event) = events.recv_timeout(TICK) {
                drawn = None;
                if let Some(exit) = event?.as_key_press_event().and_then(|it| self.press(it)) {
                    return Ok(exit);
                }
            }
        }
        Ok(Exit::Closed)
    }

    fn press(&mut self, key: KeyEvent) -> Option<Exit> {
        let runs = self.runs.len();
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
                return Some(Exit::Interrupted);
            }
            KeyCode::Char('q') | KeyCode::Esc => return Some(Exit::Closed),
            KeyCode::Tab | KeyCode::Down => self.selected = (self.selected + 1) % runs,
            KeyCode::BackTab | KeyCode::Up => self.selected = (self.selected + runs - 1) % runs,
            KeyCode::Left => self.move_by(-1, ARROW_MOVES),
            KeyCode::Right => self.move_by(1, ARROW_MOVES),
            KeyCode::Char('z') => self.zoom = (self.zoom + 1) % ZOOMS.len(),
            KeyCode::Home => self.seek(Some(0)),
            KeyCode::End => self.seek(None),
            KeyCode::Char(' ') => {
                self.is_playing = !self.is_playing;
                self.seek(self.cursor.or(Some(0)));
            }
            _ => {}
        }
        None
    }

    fn move_by(&mut self, direction: isize, moves: usize) {
        let (last, stride) = (self.last_step(), self.last_step().div_ceil(moves) as isize);
        self.seek(Some(
            self.cursor
                .unwrap_or(last)
                .saturating_add_signed(direction * stride),
        ));
    }
}
