//! Which machine is simulated, which disputed rules it follows, and how it fails.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::{env, fmt};

use milane_apple::Chip;

/// Declares an enum whose variants have names in `MILANE_SIM`.
macro_rules! switches {
    ($(#[$doc:meta])* $enum:ident { $($(#[$about:meta])* $variant:ident = $name:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $enum { $($(#[$about])* $variant),+ }

        impl $enum {
            /// Every one.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Its name in `MILANE_SIM`.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }

            fn from_name(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|switch| switch.name() == name)
            }
        }
    };
}

switches! {
    /// Behaviour that some report and others do not. Each is off unless it is asked for.
    Rule {
        /// A request with several inputs fails.
        OneInput = "one-input",
        /// A request's inputs need surfaces of one size.
        EqualInputs = "equal-inputs",
        /// A request's inputs need surfaces of ascending sizes.
        AscendingInputs = "ascending-inputs",
        /// A request's outputs need surfaces of one size.
        EqualOutputs = "equal-outputs",
        /// A request's outputs need surfaces of descending sizes.
        DescendingOutputs = "descending-outputs",
        /// A port's width must be a multiple of 32, from 64 up.
        WidePorts = "wide-ports",
        /// A surface needs 49,152 bytes.
        LargeSurfaces = "large-surfaces",
        /// Ports count in declared order, not in the order of their names.
        DeclaredOrder = "declared-order",
        /// A loaded program reports no names and no strides.
        NoInterface = "no-interface",
        /// fp32 ports fail on every chip.
        HalfPorts = "half-ports",
        /// `concat` does not compile.
        NoConcat = "no-concat",
        /// `conv` takes no bias, and no weight that is not constant.
        PlainConv = "plain-conv",
        /// `softmax` needs a length that is a power of two.
        PowerOfTwoSoftmax = "power-of-two-softmax",
        /// Only ops that two or more projects have run compile.
        ProvenOps = "proven-ops",
        /// Subnormal products are dropped on every chip.
        DropProducts = "drop-products",
        /// A sum that overflows gives zero on every chip.
        OverflowToZero = "overflow-to-zero",
        /// Products are summed in fp16.
        HalfSums = "half-sums",
        /// Element-wise ops, too, flush subnormal operands and results to zero.
        FlushSubnormals = "flush-subnormals",
        /// `reshape`, `transpose`, reductions, `pow` and slices do not compile.
        NoLayoutOps = "no-layout-ops",
        /// Core ML ignores output backings.
        DeclineBackings = "decline-backings",
        /// Arrays that Core ML allocates have padded rows.
        StrideOutputs = "stride-outputs",
        /// Arrays that Core ML allocates hold fp16 results as fp32.
        WidenOutputs = "widen-outputs",
        /// Arrays that Core ML allocates all share one piece of memory.
        AliasOutputs = "alias-outputs",
    }
}

impl Rule {
    /// The rules that a cautious program can obey all at once: the Neural Engine's, but for three
    /// that contradict programs known to train on it, and Core ML's.
    pub fn worst() -> impl Iterator<Item = Rule> {
        let excluded = [
            Self::HalfSums,
            Self::FlushSubnormals,
            Self::NoLayoutOps,
            Self::DeclaredOrder,
        ];
        Self::ALL
            .iter()
            .copied()
            .filter(move |rule| !excluded.contains(rule))
    }
}

switches! {
    /// Something that goes wrong. Each counts its own occasions, from 1.
    Failure {
        /// A compile fails.
        Compile = "fail-compile",
        /// A load fails; for Core ML, one from a compiled directory.
        Load = "fail-load",
        /// A Core ML load from memory fails.
        MemoryLoad = "fail-memory-load",
        /// A Core ML load that allows more than the CPU fails.
        AcceleratedLoad = "fail-accelerated-load",
        /// An evaluation returns an error, and leaves its outputs as they were.
        Evaluate = "fail-evaluate",
        /// An evaluation reports success, and leaves its outputs as they were.
        StaleResult = "stale-result",
        /// An evaluation reports success, with wrong numbers.
        WrongResult = "wrong-result",
        /// A program loads, and gives wrong numbers each time that it runs.
        WrongProgram = "wrong-program",
    }
}

/// A failure, and when it happens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// What goes wrong.
    pub failure: Failure,
    /// On which occasions, counted from 1.
    pub occasions: RangeInclusive<u64>,
}

impl Fault {
    /// On every occasion.
    pub fn always(failure: Failure) -> Self {
        Self {
            failure,
            occasions: 1..=u64::MAX,
        }
    }

    /// On the given occasion only.
    pub fn once(failure: Failure, occasion: u64) -> Self {
        Self {
            failure,
            occasions: occasion..=occasion,
        }
    }

    /// `NAME`, `NAME@N`, `NAME@N..` or `NAME@N..M`.
    fn parse(text: &str) -> Option<Self> {
        let (name, occasions) = text.split_once('@').unwrap_or((text, "1.."));
        let (first, last) = occasions.split_once("..").unwrap_or((occasions, occasions));
        let last = if last.is_empty() {
            u64::MAX
        } else {
            last.parse().ok()?
        };
        let first = first
            .parse()
            .ok()
            .filter(|first| (1..=last).contains(first))?;
        Some(Self {
            failure: Failure::from_name(name)?,
            occasions: first..=last,
        })
    }
}

/// How a simulated driver behaves. The default is an M4 on which nothing disputed goes wrong.
///
/// ```
/// use milane_sim::{Rule, Settings};
///
/// let settings: Settings = "no-concat, fail-evaluate@100".parse()?;
/// assert!(settings.has(Rule::NoConcat));
/// # Ok::<(), milane_sim::SettingsError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// The chip whose published rules hold.
    pub chip: Chip,
    /// The disputed rules that hold too.
    pub rules: BTreeSet<Rule>,
    /// What is made to fail.
    pub faults: Vec<Fault>,
    /// A directory that receives each program, with the values of its first run.
    pub record: Option<PathBuf>,
    /// The threads that compute; 0 means one for each core.
    pub threads: usize,
}

impl Settings {
    /// `chip`, with only its published rules.
    pub fn new(chip: Chip) -> Self {
        Self {
            chip,
            ..Self::default()
        }
    }

    /// `chip`, with the rules and faults that `MILANE_SIM` lists, recording into the directory that
    /// `MILANE_SIM_RECORD` names.
    pub fn from_env(chip: Chip) -> Result<Self, SettingsError> {
        let switches = env::var_os("MILANE_SIM").unwrap_or_default();
        let record = env::var_os("MILANE_SIM_RECORD").filter(|path| !path.is_empty());
        Ok(Self {
            chip,
            record: record.map(PathBuf::from),
            ..switches.to_string_lossy().parse()?
        })
    }

    /// Adds disputed rules.
    pub fn with_rules(mut self, rules: impl IntoIterator<Item = Rule>) -> Self {
        self.rules.extend(rules);
        self
    }

    /// Adds a fault.
    fn with_fault(mut self, fault: Fault) -> Self {
        self.faults.push(fault);
        self
    }

    /// The same machine with no fault and no recording, as probes want it.
    pub fn rules_only(&self) -> Self {
        Self {
            faults: Vec::new(),
            record: None,
            ..self.clone()
        }
    }

    /// Whether `rule` holds.
    pub fn has(&self, rule: Rule) -> bool {
        self.rules.contains(&rule)
    }
}

/// Reads a comma-separated list of rules, faults and `worst`.
impl FromStr for Settings {
    type Err = SettingsError;

    fn from_str(list: &str) -> Result<Self, SettingsError> {
        let mut items = list
            .split(',')
            .map(str::trim)
            .filter(|item| !item.is_empty());
        items.try_fold(Self::default(), |settings, item| {
            match (Rule::from_name(item), Fault::parse(item)) {
                _ if item == "worst" => Ok(settings.with_rules(Rule::worst())),
                (Some(rule), _) => Ok(settings.with_rules([rule])),
                (_, Some(fault)) => Ok(settings.with_fault(fault)),
                _ => Err(SettingsError(item.into())),
            }
        })
    }
}

/// An item of `MILANE_SIM` that is neither a rule nor a fault.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SettingsError(String);

impl fmt::Display for SettingsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules: Vec<_> = Rule::ALL.iter().map(|rule| rule.name()).collect();
        let failures: Vec<_> = Failure::ALL.iter().map(|failure| failure.name()).collect();
        write!(
            f,
            "MILANE_SIM: cannot read {:?}. Give `worst`; a rule ({}); or a fault ({}), which may end in @N, @N.. or @N..M, counting from 1",
            self.0,
            rules.join(", "),
            failures.join(", ")
        )
    }
}

impl std::error::Error for SettingsError {}
