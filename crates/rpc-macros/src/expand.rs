//! Turns a function into a builder of calls, and a handler that is registered at link time.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use syn::{Ident, ItemFn, LitStr, Result};

use crate::signature::Signature;

pub(crate) fn function(name: Option<LitStr>, item: ItemFn) -> Result<TokenStream> {
    let Signature {
        takes_context,
        names,
        types,
        value,
        fallible,
    } = Signature::read(&item.sig)?;
    let ItemFn {
        attrs,
        vis,
        mut sig,
        block,
    } = item;
    let ident = sig.ident.clone();
    let name = name.unwrap_or_else(|| LitStr::new(&ident.unraw().to_string(), ident.span()));
    // Under another name, so that the body can build calls to itself.
    sig.ident = format_ident!("__serve_{}", ident.unraw(), span = Span::mixed_site());
    let handler = &sig.ident;
    let (docs, attrs): (Vec<_>, Vec<_>) = attrs
        .into_iter()
        .partition(|attr| attr.path().is_ident("doc") || attr.path().is_ident("deprecated"));
    let lints = attrs.iter().filter(|attr| attr.path().is_ident("allow"));

    let [cx, message] = ["cx", "message"].map(|local| Ident::new(local, Span::mixed_site()));
    let context = takes_context.then(|| quote!(#cx,));
    let finish = if fallible {
        quote!(finish_result)
    } else {
        quote!(finish)
    };
    let wait = sig.asyncness.map(|_| quote!(.await));
    let serve = quote! {{
        let (#(#names,)*): (#(#types,)*) = ::rpc_core::__private::arguments(#message)?;
        ::rpc_core::__private::#finish(#handler(#context #(#names),*)#wait)
    }};
    let (kind, serve) = match sig.asyncness {
        Some(_) => (
            quote!(asynchronous),
            quote!(::std::boxed::Box::pin(async move #serve)),
        ),
        None => (quote!(plain), serve),
    };
    let own_context = takes_context.then(|| quote!(let #cx = ::core::clone::Clone::clone(#cx);));

    Ok(quote! {
        #(#docs)*
        #(#lints)*
        // A worker that only serves the function never builds a call to it.
        #[allow(dead_code)]
        #vis fn #ident(#(#names: #types),*) -> ::rpc_core::Call<#value> {
            ::rpc_core::Call::new(::std::borrow::Cow::Borrowed(#name), (#(#names,)*))
        }

        const _: () = {
            #(#attrs)*
            #sig #block

            ::rpc_core::__private::inventory::submit! {
                ::rpc_core::__private::Function::#kind(#name, ::core::module_path!(), |#cx, #message| {
                    #own_context
                    #serve
                })
            }
        };
    })
}
