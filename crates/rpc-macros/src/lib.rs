//! The `#[function]` and `#[object]` attributes of tensor-rpc. Use them through `rpc_core`.

mod function;
mod handler;
mod object;
mod signature;

use proc_macro::TokenStream;
use syn::{ItemFn, ItemImpl, LitStr, parse::Parser, parse_macro_input};

/// Lets other workers call this function.
///
/// The function's name now builds a `Call`, which `Agent::call` sends; its body runs on the callee.
///
/// - An `async fn` holds no thread while it waits, and is dropped if its caller stops waiting. A plain
///   `fn` may block, and runs on a pool of threads.
/// - Arguments and the result are owned serde types, with tensors and references at any depth. A result
///   that only ever stays behind a reference needs no serde.
/// - If it returns `impl Stream<Item = T>` or `BoxStream<'static, T>`, its caller gets a `RemoteStream<T>`.
/// - A first parameter of type `CallContext` is supplied by the callee, and is left out of the call.
/// - If the return type is spelled `Result`, an error fails the call with that error's text.
/// - It travels under its own name, or under `#[function(name = "...")]`.
#[proc_macro_attribute]
pub fn function(options: TokenStream, item: TokenStream) -> TokenStream {
    let item = parse_macro_input!(item as ItemFn);
    let expanded = read_name(options).and_then(|name| function::function(name, item));
    expanded
        .unwrap_or_else(syn::Error::into_compile_error)
        .into()
}

/// Lets other workers call the methods of this impl block, through an `RRef` to a value of its type.
///
/// The methods stay as they are. For a type `Counter`, a trait `CounterMethods` is added, which gives
/// `RRef<Counter>` each `&self` and `&mut self` method of the block. These send at once, and return a
/// `Reply`. Put methods that are not for other workers in another block.
///
/// - Parameters, results, `async` and `CallContext` are as for `#[function]`.
/// - `&self` methods run side by side, and a `&mut self` one alone. Calls from one worker get their turns
///   in the order sent.
/// - Methods travel as `Counter.add`. `#[object(name = "...")]` replaces the part before the dot.
#[proc_macro_attribute]
pub fn object(options: TokenStream, item: TokenStream) -> TokenStream {
    let item = parse_macro_input!(item as ItemImpl);
    let added = read_name(options).and_then(|name| object::object(name, &item));
    let added = added.unwrap_or_else(syn::Error::into_compile_error);
    quote::quote!(#item #added).into()
}

fn read_name(options: TokenStream) -> syn::Result<Option<LitStr>> {
    let mut name = None;
    let parser = syn::meta::parser(|option| {
        if !option.path.is_ident("name") {
            return Err(option.error("the only option is `name = \"...\"`"));
        }
        name = Some(option.value()?.parse()?);
        Ok(())
    });
    parser.parse(options)?;
    Ok(name)
}
