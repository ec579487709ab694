//! Ends streamed text at a stop string.

/// Passes text through, holding back whatever may turn out to begin a stop string.
pub(crate) struct StopStrings<'a> {
    stops: &'a [String],
    held: String,
    is_found: bool,
}

impl<'a> StopStrings<'a> {
    /// No stop string may be empty.
    pub fn new(stops: &'a [String]) -> Self {
        Self {
            stops,
            held: String::new(),
            is_found: false,
        }
    }

    /// Gives the text that is now known to come before any stop string.
    pub fn push(&mut self, piece: &str) -> String {
        if self.is_found {
            return String::new();
        }
        self.held.push_str(piece);
        if let Some(start) = self
            .stops
            .iter()
            .filter_map(|stop| self.held.find(stop))
            .min()
        {
            self.is_found = true;
            self.held.truncate(start);
            return self.flush();
        }
        let begins_a_stop = |&at: &usize| {
            self.stops
                .iter()
                .any(|stop| stop.starts_with(&self.held[at..]))
        };
        let doubtful = self
            .held
            .char_indices()
            .map(|(at, _)| at)
            .find(begins_a_stop);
        self.held
            .drain(..doubtful.unwrap_or(self.held.len()))
            .collect()
    }

    pub fn is_found(&self) -> bool {
        self.is_found
    }

    /// Gives what was held back.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_a_stop_however_the_text_is_cut() {
        let stops = ["私🙂".to_owned(), "aab".to_owned()];
        for (text, expected) in [("é私私🙂x", "é私"), ("xaaaby", "xa"), ("a私aa", "a私aa")]
        {
            let chars: Vec<char> = text.chars().collect();
            for size in 1..=chars.len() {
                let mut filter = StopStrings::new(&stops);
                let pieces = chars
                    .chunks(size)
                    .map(|piece| filter.push(&String::from_iter(piece)));
                let passed: String = pieces.collect();
                assert_eq!(passed + &filter.flush(), expected);
                assert_eq!(filter.is_found(), text != expected);
            }
        }
    }
}
