//! The power that a Mac's chip draws, from energy counters that need no privileges.

#[cfg(all(feature = "private-api", target_os = "macos"))]
mod io_report;

use std::fmt;
use std::time::Instant;

use serde::{Deserialize, Serialize};

/// The mean power of the whole machine's units over some time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Watts {
    /// The Neural Engine.
    pub ane: f64,
    /// The GPU.
    pub gpu: f64,
    /// All CPU cores.
    pub cpu: f64,
}

impl fmt::Display for Watts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ane, gpu, cpu } = self;
        write!(f, "ANE {ane:.1} GPU {gpu:.1} CPU {cpu:.1} W")
    }
}

/// One of the system's counters.
struct Channel {
    name: String,
    unit: String,
    value: i64,
}

/// Measures power between readings. It has nothing to say where the counters cannot be read.
pub struct PowerMeter {
    read_channels: Box<dyn Fn() -> Vec<Channel> + Send>,
    last: Option<([f64; 3], Instant)>,
}

impl PowerMeter {
    /// Starts the first interval.
    pub fn start() -> Self {
        #[cfg(all(feature = "private-api", target_os = "macos"))]
        let read_channels = {
            let counters = io_report::Subscription::open();
            move || {
                counters
                    .as_ref()
                    .and_then(|it| it.read())
                    .unwrap_or_default()
            }
        };
        #[cfg(not(all(feature = "private-api", target_os = "macos")))]
        let read_channels = Vec::new;
        let mut meter = Self {
            read_channels: Box::new(read_channels),
            last: None,
        };
        meter.read();
        meter
    }

    /// The mean power since the last reading.
    pub fn read(&mut self) -> Option<Watts> {
        let (now, time) = (joules(&(self.read_channels)())?, Instant::now());
        let (before, earlier) = self.last.replace((now, time))?;
        let seconds = (time - earlier).as_secs_f64();
        let [ane, gpu, cpu] = std::array::from_fn(|it| (now[it] - before[it]) / seconds);
        // Counters that stood still or started again say nothing.
        let is_sound = [ane, gpu, cpu].iter().all(|it| (0.0..1e3).contains(it)) && cpu > 0.0;
        is_sound.then_some(Watts { ane, gpu, cpu })
    }
}

/// The energy used so far by the Neural Engine, the GPU and the CPU. Larger chips have a channel
/// for each engine and each die; the names are those that the macmon project found.
fn joules(channels: &[Channel]) -> Option<[f64; 3]> {
    let mut sums = None;
    for Channel { name, unit, value } in channels {
        let index = match name.as_str() {
            _ if name.starts_with("ANE") => 0,
            "GPU Energy" => 1,
            _ if name.ends_with("CPU Energy") => 2,
            _ => continue,
        };
        let joule = match unit.trim() {
            "mJ" => 1e3,
            "uJ" => 1e6,
            "nJ" => 1e9,
            _ => return None,
        };
        sums.get_or_insert([0.0; 3])[index] += *value as f64 / joule;
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn channels_are_summed_in_joules_by_unit() {
        let channel = |(name, unit, value): (&str, &str, i64)| Channel {
            name: name.into(),
            unit: unit.into(),
            value,
        };
        let channels = [
            ("ANE0_0", "mJ", 500),
            ("ANE0_1", "mJ", 1500),
            ("GPU", "mJ", 3000),
            ("GPU Energy", "nJ ", 3_000_000_000),
            ("PCPU", "mJ", 1000),
            ("DIE_0_CPU Energy", "uJ", 4_000_000),
        ];
        assert_eq!(joules(&channels.map(channel)), Some([2.0, 3.0, 4.0]));
        assert_eq!(joules(&[channel(("ANE", "kWh", 1))]), None);
        assert_eq!(joules(&[]), None);
    }
}
