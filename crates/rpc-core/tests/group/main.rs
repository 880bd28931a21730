//! Tests of whole groups, across real processes. Each module names the invariants it covers.
#![cfg(target_os = "linux")]

mod backpressure;
mod bad_frames;
mod bad_input;
mod by_value;
mod calls;
mod carriers;
mod deadlines;
mod descriptors;
mod dropping;
mod elastic;
mod encryption;
mod errors;
mod footprint;
mod fork;
mod functions;
mod groups;
mod keeping;
mod latency;
mod lifetime;
mod limited;
mod links;
mod liveness;
mod metrics;
mod nesting;
mod objects;
mod overtaking;
mod past_limits;
mod references;
mod roster;
mod shutdown;
mod size;
mod streams;
mod trust;
mod values;
mod views;
