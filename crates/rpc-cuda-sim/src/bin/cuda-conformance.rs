//! Runs the driver conformance checks, on the real driver or with `--stand-in` on the stand-in.

use std::process::ExitCode;

#[cfg(target_os = "linux")]
fn main() -> ExitCode {
    use rpc_cuda_sim::conformance::{self, Verdict};
    use rpc_cuda_sim::{Setup, Sim};

    conformance::serve_if_child();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let outcomes = match &arguments[..] {
        [] => conformance::run(),
        [flag] if flag == "--stand-in" => {
            let setup = Setup {
                devices: 2,
                ..Setup::default()
            };
            conformance::run_on(&Sim::new(), &setup)
        }
        _ => {
            eprintln!("usage: cuda-conformance [--stand-in]");
            return ExitCode::from(2);
        }
    };
    outcomes.iter().for_each(|outcome| println!("{outcome}"));
    let failed = |outcome: &conformance::Outcome| matches!(outcome.verdict, Verdict::Failed(_));
    ExitCode::from(u8::from(outcomes.iter().any(failed)))
}

#[cfg(not(target_os = "linux"))]
fn main() -> ExitCode {
    eprintln!("the conformance checks need Linux");
    ExitCode::FAILURE
}
