//! Tests of a whole [`Process`](crate::Process), with a simulated front end and mock devices.

mod exit;
mod fixture;
mod policy;
mod profile;
