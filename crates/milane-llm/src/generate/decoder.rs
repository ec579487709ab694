//! Gives the next token's logits, and keeps the keys and values of the tokens so far.

use super::runner::Runner;
use crate::chat::shared_length;
use crate::error::Result;

pub(super) struct Decoder {
    runner: Runner,
    /// Reads prompts on another device, into the same cache.
    prefill: Option<Runner>,
    /// The tokens whose keys and values are in the cache.
    cached: Vec<u32>,
    slots: usize,
    logits: Vec<f32>,
}

impl Decoder {
    pub fn new(runner: Runner) -> Self {
        let logits = vec![0.0; runner.config().vocab];
        Self {
            runner,
            prefill: None,
            cached: Vec::new(),
            slots: 0,
            logits,
        }
    }

    pub fn runner(&self) -> &Runner {
        &self.runner
    }

    /// The runner that decodes, then any that reads prompts.
    pub fn runners(&self) -> impl Iterator<Item = &Runner> {
        [&self.runner].into_iter().chain(&self.prefill)
    }

    /// From now on `prefill` reads prompts. The cache starts again.
    pub fn prefill_with(&mut self, prefill: Runner) {
        (self.prefill, self.cached, self.slots) = (Some(prefill), Vec::new(), 0);
    }

    /// How many of these tokens need not be computed again. The last always is, for its logits.
    pub fn reusable(&self, ids: &[u32]) -> usize {
        let earlier = &ids[..ids.len().saturating_sub(1)];
        if earlier == self.cached {
            earlier.len()
        } else {
            shared_length(earlier, &self.cached)
        }
    }

    /// Reads one more chunk of `ids`, which must not be empty. Once all are read, it gives the
    /// logits of the token after them.
    pub fn advance(&mut self, ids: &[u32]) -> Result<Option<&mut [f32]>> {
        self.cached.truncate(self.reusable(ids));
        let (start, new) = (self.cached.len(), &ids[self.cached.len()..]);
        self.reserve(start + self.runner.slots_for(new.len()))?;
        let chunk = &new[..new.len().min(self.runner.chunk())];
        let reader = self
            .prefill
            .as_mut()
            .filter(|_| new.len() > 1)
            .unwrap_or(&mut self.runner);
        reader.read(chunk, start, self.slots)?;
        self.cached.extend(chunk);
        if chunk.len() < new.len() {
            return Ok(None);
        }
        reader.logits(&mut self.logits)?;
        Ok(Some(&mut self.logits))
    }

    /// Grows the cache to hold `tokens`.
    fn reserve(&mut self, tokens: usize) -> Result<()> {
        if tokens <= self.slots {
            return Ok(());
        }
        let mut slots = self.runner.first_slots();
        while slots < tokens {
            slots *= self.runner.growth();
        }
        // An error part-way leaves nothing that is taken for cached.
        let cached = std::mem::take(&mut self.cached);
        self.slots = 0;
        self.runner.make_cache(slots, !cached.is_empty())?;
        if let Some(prefill) = &mut self.prefill {
            prefill.share_cache(&mut self.runner, slots)?;
        }
        (self.cached, self.slots) = (cached, slots);
        Ok(())
    }
}
