//! Turns async functions into one test per link, and matches call errors.

/// Panics unless a call's result is an error whose kind matches the pattern, and gives that error.
#[macro_export]
macro_rules! fails {
    ($result:expr, $kind:pat $(if $guard:expr)? $(,)?) => {
        match $result {
            Err(error) if matches!(error.kind(), $kind $(if $guard)?) => error,
            Err(error) => panic!("expected {}, got {error:?}", stringify!($kind $(if $guard)?)),
            Ok(_) => panic!("expected {}, but the call succeeded", stringify!($kind)),
        }
    };
}

/// For each `async fn name(Transport)`, makes the tests `name::local`, `name::shm` and `name::tcp`.
#[macro_export]
macro_rules! on_every_link {
    ($($name:ident),+ $(,)?) => {
        $($crate::link_tests!($name: local Local, shm SharedMemory, tcp Tcp);)+
    };
}

/// For each `async fn name(Transport)`, makes the tests `name::shm` and `name::tcp`.
#[macro_export]
macro_rules! between_processes {
    ($($name:ident),+ $(,)?) => {
        $($crate::link_tests!($name: shm SharedMemory, tcp Tcp);)+
    };
}

/// For each `async fn name(Transport)`, makes the tests `encrypted::name`, on TCP, and `grpc::name`.
#[macro_export]
macro_rules! as_between_hosts {
    ($($name:ident),+ $(,)?) => {
        mod encrypted {
            $(#[test]
            fn $name() {
                $crate::scenario_encrypted(super::$name(::rpc_core::Transport::Tcp));
            })+
        }
        mod grpc {
            $(#[test]
            fn $name() {
                $crate::scenario(super::$name(::rpc_core::Transport::Grpc));
            })+
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! link_tests {
    ($name:ident: $($test:ident $transport:ident),+) => {
        mod $name {
            $(#[test]
            fn $test() {
                $crate::scenario(super::$name(::rpc_core::Transport::$transport));
            })+
        }
    };
}
