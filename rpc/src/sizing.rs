//! How many ports a device needs, and how large a launch may be when it cannot have them.
//!
//! A GPU may leave a resident wave unscheduled for as long as others run. If that wave holds a
//! port, a wave that waits for the port waits for ever. So there must be a port for every resident
//! wave.

use core::fmt;

use crate::wire::MAX_LANES;
use crate::{Demand, Generation, Layout};

impl Demand {
    /// How many ports it takes for no wave ever to wait for another.
    fn ports(self) -> u64 {
        u64::from(self.resident_waves) * u64::from(self.ports_per_wave)
    }
}

/// The number of teams in a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Teams {
    /// This many are wanted, but the kernel also gives right results with fewer.
    AtMost(u64),
    /// The program chose this number, so it cannot be lowered.
    Exactly(u64),
}

/// Why the ports cannot be sized so as to rule out deadlock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SizingError {
    /// One of the demand's numbers is zero, or it has more than 64 lanes.
    InvalidDemand(Demand),
    /// The device needs more ports than the client can hold.
    ClientTooSmall {
        /// How many ports the device needs.
        needed: u64,
        /// How many ports the client can hold.
        limit: u32,
    },
    /// A launch that cannot shrink needs more ports than there are.
    LaunchTooLarge {
        /// How many ports the launch needs.
        needed: u64,
        /// How many ports the layout has.
        limit: u32,
    },
}

impl fmt::Display for SizingError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::InvalidDemand(Demand { resident_waves, lanes, ports_per_wave }) => write!(
                f,
                "cannot size RPC ports for {resident_waves} waves of {lanes} lanes with \
                 {ports_per_wave} ports each: all must be positive, and lanes at most {MAX_LANES}"
            ),
            Self::ClientTooSmall { needed, limit } => write!(
                f,
                "the device needs {needed} RPC ports to rule out deadlock, but the image's client \
                 holds only {limit}"
            ),
            Self::LaunchTooLarge { needed, limit } => write!(
                f,
                "the launch needs {needed} RPC ports to rule out deadlock, but the image's client \
                 holds only {limit}; launch fewer teams or threads"
            ),
        }
    }
}

impl core::error::Error for SizingError {}

impl Layout {
    /// Gives the device all the ports it needs, so that every launch is safe.
    ///
    /// # Errors
    /// If the client cannot hold that many, or `demand` is invalid.
    pub fn new(generation: Generation, demand: Demand) -> Result<Self, SizingError> {
        let layout = Self::bounded(generation, demand)?;
        let too_small = SizingError::ClientTooSmall { needed: demand.ports(), limit: layout.ports };
        if layout.bounds_launches() { Err(too_small) } else { Ok(layout) }
    }

    /// Gives the device as many of the ports it needs as the client can hold. Every launch must
    /// then pass through [`fit_launch`](Self::fit_launch).
    ///
    /// # Errors
    /// If `demand` is invalid.
    pub fn bounded(generation: Generation, demand: Demand) -> Result<Self, SizingError> {
        if demand.ports() == 0 || !(1..=MAX_LANES as u32).contains(&demand.lanes) {
            return Err(SizingError::InvalidDemand(demand));
        }
        let ports = demand.ports().min(generation.port_limit().into()) as u32;
        Ok(Self { generation, demand, ports })
    }

    /// Whether the device can hold more waves than the ports serve. If so, kernels that share
    /// these ports must also run one at a time.
    pub fn bounds_launches(&self) -> bool {
        self.demand.ports() > self.ports.into()
    }

    /// The number of teams of `threads` threads to launch so that the resident waves fit the ports.
    ///
    /// # Errors
    /// If an exact number of teams does not fit, or not even one team does.
    pub fn fit_launch(&self, teams: Teams, threads: u32) -> Result<u64, SizingError> {
        let (Teams::AtMost(wanted) | Teams::Exactly(wanted)) = teams;
        let waves_per_team = threads.div_ceil(self.demand.lanes).max(1);
        let ports_per_team = u64::from(waves_per_team) * u64::from(self.demand.ports_per_wave);
        let fitting = u64::from(self.ports) / ports_per_team;
        let needed = match teams {
            _ if wanted <= fitting || !self.bounds_launches() => return Ok(wanted),
            Teams::AtMost(_) if fitting > 0 => return Ok(fitting),
            Teams::AtMost(_) => ports_per_team,
            Teams::Exactly(_) => ports_per_team.saturating_mul(wanted).min(self.demand.ports()),
        };
        Err(SizingError::LaunchTooLarge { needed, limit: self.ports })
    }
}
