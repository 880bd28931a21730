//! The handler of a function or a method, which is registered at link time.

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::{Ident, LitStr, Type};

use crate::signature::{Receiver, Signature, Streaming};

/// `callee` is the path of the user's function, and `object` the type that it is a method of.
pub(crate) fn register(
    name: &LitStr,
    callee: TokenStream,
    object: Option<&Type>,
    signature: &Signature,
) -> TokenStream {
    let Signature {
        names,
        types,
        value,
        ..
    } = signature;
    let private = quote!(::rpc_core::__private);
    let locals = ["cx", "invocation", "scope", "result"];
    let [cx, invocation, scope, result] = locals.map(|local| Ident::new(local, Span::mixed_site()));
    let (mode, this) = match signature.receiver {
        None => (quote!(None), None),
        Some(Receiver::Shared) => (
            quote!(Some(#private::Mode::Shared)),
            Some(quote!(#scope.shared::<#object>()?,)),
        ),
        Some(Receiver::Exclusive) => (
            quote!(Some(#private::Mode::Exclusive)),
            Some(quote!(#scope.exclusive::<#object>()?,)),
        ),
    };
    let context = signature.takes_context.then(|| quote!(#cx,));
    let own_context = signature
        .takes_context
        .then(|| quote!(let #cx = ::core::clone::Clone::clone(#cx);));
    let wait = signature.is_async.then(|| quote!(.await));
    let check = signature
        .fallible
        .then(|| quote!(.map_err(#private::failed)?));
    let serve_stream = match signature.streaming {
        None => None,
        Some(Streaming::Items) => Some(quote!(#private::serve_stream)),
        Some(Streaming::Results) => Some(quote!(#private::serve_fallible_stream)),
    };
    let serve = quote! {{
        #[allow(unused_imports)]
        use #private::{Encodable as _, Opaque as _};
        #[allow(unused_mut)]
        let ((#(#names,)*), mut #scope) = #invocation.open::<(#(#types,)*)>()?;
        #[allow(unused_parens)]
        let #result: #value = #serve_stream(#callee(#this #context #(#names),*) #wait #check);
        #scope.finish(#result, (&#private::Probe::<#value>::NEW).encoder())
    }};
    let (kind, serve) = match signature.is_async {
        true => (
            quote!(asynchronous),
            quote!(::std::boxed::Box::pin(async move #serve)),
        ),
        false => (quote!(plain), serve),
    };
    quote! {
        #private::inventory::submit! {
            #private::Function::#kind(
                #name,
                ::core::module_path!(),
                ::core::option::Option::#mode,
                |#cx, #invocation| {
                    #own_context
                    #serve
                },
            )
        }
    }
}

/// The expression that builds a call, from parameters of the signature's names.
pub(crate) fn build_call(name: &LitStr, Signature { names, .. }: &Signature) -> TokenStream {
    quote!(::rpc_core::Call::new(::std::borrow::Cow::Borrowed(#name), (#(::rpc_core::__private::Given::new(#names),)*)))
}
