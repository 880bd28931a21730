//! Leaves a type's methods as they are, and adds their handlers and a trait that calls them remotely.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use syn::visit_mut::{self, VisitMut};
use syn::{ImplItem, ItemImpl, LitStr, Result, Type};

use crate::handler;
use crate::signature::{Signature, refuse};

/// The methods that a reference or its proxies have themselves, and that would hide the object's.
const RESERVED: [&str; 17] = [
    "call",
    "clone",
    "detached",
    "device_map",
    "fetch",
    "is_owner",
    "local",
    "local_blocking",
    "local_mut",
    "local_mut_blocking",
    "made",
    "metadata",
    "no_timeout",
    "owner",
    "remote",
    "timeout",
    "with",
];

pub(crate) fn object(name: Option<LitStr>, item: &ItemImpl) -> Result<TokenStream> {
    if let Some((path, _)) = &item.trait_ {
        return refuse(
            path,
            "an #[object] is a type's own impl block, not a trait's",
        );
    } else if !item.generics.params.is_empty() {
        return refuse(
            &item.generics,
            "an #[object] cannot be generic: its owner must know the types",
        );
    }
    let object = &*item.self_ty;
    let Some(ident) = last_ident(object) else {
        return refuse(object, "an #[object] must be a named type");
    };
    let prefix = name.map_or_else(|| ident.unraw().to_string(), |name| name.value());
    let (mut calls, mut handlers) = (Vec::new(), Vec::new());
    for item in &item.items {
        let ImplItem::Fn(method) = item else { continue };
        if method.sig.receiver().is_none() {
            continue;
        }
        let (mut sig, ident) = (method.sig.clone(), &method.sig.ident);
        if RESERVED.contains(&ident.unraw().to_string().as_str()) {
            return refuse(
                ident,
                "a reference has a method of this name itself: choose another",
            );
        }
        NameSelf(object).visit_signature_mut(&mut sig);
        let signature = Signature::read(&sig)?;
        let name = LitStr::new(&format!("{prefix}.{}", ident.unraw()), ident.span());
        let with_attrs = |names: &'static [&str]| {
            let attrs = method.attrs.iter();
            attrs.filter(|attr| names.iter().any(|name| attr.path().is_ident(name)))
        };
        let (docs, cfgs) = (
            with_attrs(&["doc", "deprecated", "cfg", "allow"]),
            with_attrs(&["cfg"]),
        );
        let Signature {
            names,
            types,
            value,
            ..
        } = &signature;
        let call = handler::build_call(&name, &signature);
        calls.push(quote! {
            #(#docs)*
            fn #ident(&self, #(#names: #types),*) -> Self::Output<#value> {
                ::rpc_core::__private::Receiver::<#object>::receive(self, #call)
            }
        });
        let handler = handler::register(&name, quote!(<#object>::#ident), Some(object), &signature);
        handlers.push(quote!(#(#cfgs)* #[allow(deprecated)] const _: () = { #handler };));
    }
    let methods = format_ident!("{}Methods", ident.unraw());
    let summary = format!("Calls the methods of `{ident}` through a reference to one.");
    Ok(quote! {
        #[doc = #summary]
        #[allow(dead_code, missing_docs, private_bounds, private_interfaces, unreachable_pub)]
        #[allow(clippy::wrong_self_convention, clippy::len_without_is_empty)]
        pub trait #methods: ::rpc_core::__private::Receiver<#object> {
            #(#calls)*
        }

        impl<R: ::rpc_core::__private::Receiver<#object>> #methods for R {}

        #(#handlers)*
    })
}

fn last_ident(ty: &Type) -> Option<&syn::Ident> {
    match ty {
        Type::Group(group) => last_ident(&group.elem),
        Type::Path(path) => Some(&path.path.segments.last()?.ident),
        _ => None,
    }
}

/// Spells `Self` out, since it means something else in the trait.
struct NameSelf<'a>(&'a Type);

impl VisitMut for NameSelf<'_> {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        match ty {
            Type::Path(path) if path.path.is_ident("Self") => *ty = self.0.clone(),
            ty => visit_mut::visit_type_mut(self, ty),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_cannot_be_an_object_is_refused_with_the_reason() {
        for (block, reason) in [
            ("impl Clone for A {}", "not a trait's"),
            ("impl<T> A<T> {}", "cannot be generic"),
            ("impl A { fn fetch(&self) {} }", "choose another"),
            ("impl A { fn f(self) {} }", "`&self` or `&mut self`"),
            (
                "impl A { fn f(self: Arc<Self>) {} }",
                "`&self` or `&mut self`",
            ),
            (
                "impl A { fn f(&self) -> &str {} }",
                "a reference cannot travel",
            ),
        ] {
            let error = object(None, &syn::parse_str(block).unwrap()).unwrap_err();
            assert!(error.to_string().contains(reason), "{block}: {error}");
        }
    }
}
