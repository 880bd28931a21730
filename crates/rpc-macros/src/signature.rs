//! Reads a function's signature as a call, and refuses what cannot travel.

use quote::{ToTokens, format_ident};
use syn::visit::Visit;
use syn::{
    Error, FnArg, GenericArgument, Ident, Pat, PathArguments, PathSegment, Result, ReturnType,
    Type, TypeParamBound, parse_quote,
};

/// Serde implements its traits for tuples up to this length.
const MAX_ARGUMENTS: usize = 16;

/// How a method takes its object.
#[derive(Clone, Copy)]
pub(crate) enum Receiver {
    Shared,
    Exclusive,
}

/// What a returned stream yields.
#[derive(Clone, Copy)]
pub(crate) enum Streaming {
    Items,
    Results,
}

pub(crate) struct Signature {
    pub(crate) is_async: bool,
    pub(crate) receiver: Option<Receiver>,
    pub(crate) takes_context: bool,
    /// The parameters that travel.
    pub(crate) names: Vec<Ident>,
    pub(crate) types: Vec<Type>,
    /// What the caller gets.
    pub(crate) value: Type,
    /// Whether that comes wrapped in a `Result`.
    pub(crate) fallible: bool,
    pub(crate) streaming: Option<Streaming>,
}

impl Signature {
    pub(crate) fn read(signature: &syn::Signature) -> Result<Self> {
        if !signature.generics.params.is_empty() {
            return refuse(
                &signature.generics,
                "a remote function cannot be generic: its callee must know the types",
            );
        }
        if let syn::Safety::Unsafe(unsafety) = signature.safety {
            return refuse(
                unsafety,
                "a remote function cannot be unsafe: any member may call it",
            );
        }
        let (mut takes_context, mut names, mut types) = (false, Vec::new(), Vec::new());
        let borrowed = |mutability: Option<_>| match mutability {
            Some(_) => Some(Receiver::Exclusive),
            None => Some(Receiver::Shared),
        };
        let receiver = match signature.receiver().map(|it| (it, &it.kind)) {
            None => None,
            Some((_, syn::ReceiverKind::Reference(_, _, mutability))) => borrowed(*mutability),
            Some((_, syn::ReceiverKind::Typed(_, ty))) if let Type::Reference(this) = &**ty => {
                borrowed(this.mutability)
            }
            Some((receiver, _)) => {
                return refuse(receiver, "a remote method takes `&self` or `&mut self`");
            }
        };
        let inputs = signature.inputs.iter().filter_map(|input| match input {
            FnArg::Typed(input) => Some(input),
            FnArg::Receiver(_) => None,
        });
        for (index, input) in inputs.enumerate() {
            check_owned(&input.ty)?;
            if named(&input.ty, "CallContext").is_some() {
                if index > 0 {
                    return refuse(input, "`CallContext` must be the first parameter");
                }
                takes_context = true;
                continue;
            }
            if names.len() == MAX_ARGUMENTS {
                return refuse(
                    input,
                    "a remote function takes at most 16 arguments: group some in a struct",
                );
            }
            names.push(match &*input.pat {
                Pat::Ident(pattern) => pattern.ident.clone(),
                _ => format_ident!("argument_{index}"),
            });
            types.push((*input.ty).clone());
        }
        let returned = match &signature.output {
            ReturnType::Default => parse_quote!(()),
            ReturnType::Type(_, returned) => (**returned).clone(),
        };
        let (fallible, mut value) = unwrap_result(returned);
        let streaming = stream_item(&value).cloned().map(|item| {
            let (fallible, item) = unwrap_result(item);
            value = parse_quote!(::rpc_core::RemoteStream<#item>);
            if fallible {
                Streaming::Results
            } else {
                Streaming::Items
            }
        });
        check_owned(&value)?;
        Ok(Self {
            is_async: signature.asyncness.is_some(),
            receiver,
            streaming,
            takes_context,
            names,
            types,
            value,
            fallible,
        })
    }
}

pub(crate) fn refuse<T>(what: impl ToTokens, why: &str) -> Result<T> {
    Err(Error::new_spanned(what, why))
}

/// The last segment of a path type, if it has this name.
fn named<'a>(ty: &'a Type, name: &str) -> Option<&'a PathSegment> {
    match ty {
        // A type that came through `macro_rules!` is wrapped in an invisible group.
        Type::Group(group) => named(&group.elem, name),
        Type::Path(path) => path
            .path
            .segments
            .last()
            .filter(|segment| segment.ident == name),
        _ => None,
    }
}

/// Whether the type is spelled `Result`, and what it holds if all is well.
fn unwrap_result(ty: Type) -> (bool, Type) {
    let ok = named(&ty, "Result").map(ok_type);
    (ok.is_some(), ok.unwrap_or(ty))
}

/// `T` of `impl Stream<Item = T>` or `BoxStream<'_, T>`.
fn stream_item(ty: &Type) -> Option<&Type> {
    let segment = match ty {
        Type::Group(group) => return stream_item(&group.elem),
        Type::ImplTrait(opaque) => opaque.bounds.iter().find_map(|bound| match bound {
            TypeParamBound::Trait(bound) => bound
                .path
                .segments
                .last()
                .filter(|last| last.ident == "Stream"),
            _ => None,
        }),
        ty => named(ty, "BoxStream"),
    };
    let PathArguments::AngleBracketed(arguments) = &segment?.arguments else {
        return None;
    };
    arguments.args.iter().find_map(|argument| match argument {
        GenericArgument::Type(item) => Some(item),
        GenericArgument::AssocType(item) => Some(&item.ty),
        _ => None,
    })
}

/// `T` of `Result<T, ..>`; an alias with no arguments is taken to mean `()`.
fn ok_type(result: &PathSegment) -> Type {
    match &result.arguments {
        PathArguments::AngleBracketed(arguments) => match arguments.args.first() {
            Some(GenericArgument::Type(ty)) => ty.clone(),
            _ => parse_quote!(()),
        },
        _ => parse_quote!(()),
    }
}

fn check_owned(ty: &Type) -> Result<()> {
    struct Check(Result<()>);

    impl Visit<'_> for Check {
        fn visit_type_reference(&mut self, ty: &syn::TypeReference) {
            self.0 = refuse(
                ty,
                "a reference cannot travel: use an owned type, such as `String` or `Tensor`",
            );
        }

        fn visit_type_impl_trait(&mut self, ty: &syn::TypeImplTrait) {
            self.0 = refuse(ty, "`impl Trait` cannot travel: name the type");
        }
    }

    let mut check = Check(Ok(()));
    check.visit_type(ty);
    check.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_cannot_travel_is_refused_with_the_reason() {
        let many = format!("fn f({})", "_: u8, ".repeat(17));
        for (signature, reason) in [
            ("fn f(text: &str)", "a reference cannot travel"),
            (
                "fn f() -> Result<Vec<&'static str>>",
                "a reference cannot travel",
            ),
            ("fn f() -> impl Send", "`impl Trait` cannot travel"),
            ("fn f<T>(value: T)", "cannot be generic"),
            ("unsafe fn f()", "cannot be unsafe"),
            (
                "fn f(n: u8, cx: CallContext)",
                "must be the first parameter",
            ),
            (&many, "at most 16 arguments"),
        ] {
            let error = Signature::read(&syn::parse_str(signature).unwrap()).err();
            assert!(
                error.is_some_and(|error| error.to_string().contains(reason)),
                "{signature}"
            );
        }
    }
}
