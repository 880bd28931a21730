//! Turns a function into a builder of calls, and a handler that is registered at link time.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use syn::{ItemFn, LitStr, Result};

use crate::handler;
use crate::signature::{Signature, refuse};

pub(crate) fn function(name: Option<LitStr>, item: ItemFn) -> Result<TokenStream> {
    if let Some(receiver) = item.sig.receiver() {
        return refuse(
            receiver,
            "a #[function] cannot take `self`: put #[object] on the impl block",
        );
    }
    let signature = Signature::read(&item.sig)?;
    let ItemFn {
        attrs,
        vis,
        mut sig,
        block,
        ..
    } = item;
    let ident = sig.ident.clone();
    let name = name.unwrap_or_else(|| LitStr::new(&ident.unraw().to_string(), ident.span()));
    // Under another name, so that the body can build calls to itself.
    sig.ident = format_ident!("__serve_{}", ident.unraw(), span = Span::mixed_site());
    let callee = &sig.ident;
    let (docs, attrs): (Vec<_>, Vec<_>) = attrs
        .into_iter()
        .partition(|attr| attr.path().is_ident("doc") || attr.path().is_ident("deprecated"));
    let lints = attrs.iter().filter(|attr| attr.path().is_ident("allow"));

    let handler = handler::register(&name, quote!(#callee), None, &signature);
    let call = handler::build_call(&name, &signature);
    let Signature {
        names,
        types,
        value,
        ..
    } = signature;
    Ok(quote! {
        #(#docs)*
        #(#lints)*
        // A worker that only serves the function never builds a call to it.
        #[allow(dead_code)]
        #vis fn #ident(#(#names: #types),*) -> ::rpc_core::Call<#value> {
            #call
        }

        const _: () = {
            #(#attrs)*
            #sig #block

            #handler
        };
    })
}
