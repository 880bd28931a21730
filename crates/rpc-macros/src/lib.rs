//! The `#[function]` attribute of tensor-rpc. Use it through `rpc_core`.

mod expand;
mod signature;

use proc_macro::TokenStream;
use syn::{ItemFn, LitStr, parse_macro_input};

/// Lets other workers call this function.
///
/// The function's name now builds a `Call`, which `Agent::call` sends; its body runs on the callee.
///
/// - An `async fn` holds no thread while it waits, and is dropped if its caller stops waiting. A plain
///   `fn` may block, and runs on a pool of threads.
/// - Arguments and the result are owned serde types, with tensors at any depth.
/// - A first parameter of type `CallContext` is supplied by the callee, and is left out of the call.
/// - If the return type is spelled `Result`, an error fails the call with that error's text.
/// - It travels under its own name, or under `#[function(name = "...")]`.
#[proc_macro_attribute]
pub fn function(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut name: Option<LitStr> = None;
    let parser = syn::meta::parser(|option| {
        if !option.path.is_ident("name") {
            return Err(option.error("the only option is `name = \"...\"`"));
        }
        name = Some(option.value()?.parse()?);
        Ok(())
    });
    parse_macro_input!(options with parser);
    let item = parse_macro_input!(item as ItemFn);
    expand::function(name, item)
        .unwrap_or_else(syn::Error::into_compile_error)
        .into()
}
