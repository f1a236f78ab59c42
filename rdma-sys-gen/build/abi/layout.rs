//! Lists the sizes, offsets and constants of the bindings.

use syn::{Field, Item, Type};

use super::Sources;

/// In the name of a type that has none in C.
const UNNAMED_TYPE: &str = "__bindgen_ty_";
/// In the name of a member that has none in C.
const UNNAMED_MEMBER: &str = "__bindgen_anon_";

struct Record<'a> {
    keyword: &'static str,
    name: String,
    fields: Vec<&'a Field>,
}

/// One number, as an expression of each language.
struct Fact {
    c: String,
    rust: String,
}

/// An array of every fact in C, and a parallel one in Rust that also has the C expressions.
pub fn facts(items: &[Item]) -> Sources {
    let mut facts = Vec::new();
    for item in items {
        if let Item::Const(constant) = item {
            let name = constant.ident.to_string();
            facts.push(Fact {
                c: name.clone(),
                rust: name,
            });
        }
    }
    let records = records(items);
    for record in records
        .iter()
        .filter(|record| !record.name.contains(UNNAMED_TYPE))
    {
        let Record { keyword, name, .. } = record;
        for (c, rust) in [("sizeof", "size_of"), ("_Alignof", "align_of")] {
            facts.push(Fact {
                c: format!("{c}({keyword} {name})"),
                rust: format!("{rust}::<{name}>()"),
            });
        }
        for path in members(record, &records) {
            let (in_c, in_rust) = (c_path(&path), path.join("."));
            facts.push(Fact {
                c: format!("offsetof({keyword} {name}, {in_c})"),
                rust: format!("offset_of!({name}, {in_rust})"),
            });
            facts.push(Fact {
                c: format!("sizeof((({keyword} {name} *)0)->{in_c})"),
                rust: format!("size_of_member!({name}, {in_rust})"),
            });
        }
    }
    let list = |entry: fn(&Fact) -> String| facts.iter().map(entry).collect::<String>();
    Sources {
        c: format!(
            "const long long c_facts[] = {{\n{}}};\n",
            list(|fact| format!("{},\n", fact.c))
        ),
        rust: format!(
            "[\n{}]",
            list(|fact| format!("({:?}, {} as i64),\n", fact.c, fact.rust))
        ),
    }
}

/// For each structure that holds operations, a `spies!` line that names them.
pub fn spies(items: &[Item]) -> String {
    let mut code = String::new();
    for Record { name, fields, .. } in records(items) {
        let operations: Vec<String> = fields
            .into_iter()
            .filter(|field| type_name(field).is_some_and(|name| name == "Option"))
            .map(field_name)
            .enumerate()
            .map(|(index, field)| format!("{field} = {index}"))
            .collect();
        if !operations.is_empty() {
            code += &format!("spies!({name}: {});\n", operations.join(", "));
        }
    }
    code
}

/// The structures and unions, apart from those that C only declares.
fn records(items: &[Item]) -> Vec<Record<'_>> {
    let all = items.iter().filter_map(|item| match item {
        Item::Struct(item) => Some(("struct", &item.ident, item.fields.iter())),
        Item::Union(item) => Some(("union", &item.ident, item.fields.named.iter())),
        _ => None,
    });
    all.map(|(keyword, name, fields)| Record {
        keyword,
        name: name.to_string(),
        fields: fields.collect(),
    })
    .filter(|record| {
        record
            .fields
            .iter()
            .all(|field| !matches!(&*field_name(field), "_unused" | "_address"))
    })
    .collect()
}

/// The path to each member that C can name, through the types that it cannot.
fn members(record: &Record<'_>, records: &[Record<'_>]) -> Vec<Vec<String>> {
    let mut paths = Vec::new();
    for field in &record.fields {
        let name = field_name(field);
        let unnamed = type_name(field).filter(|name| name.contains(UNNAMED_TYPE));
        if let Some(inner) = records
            .iter()
            .find(|record| Some(&record.name) == unnamed.as_ref())
        {
            let below = members(inner, records).into_iter();
            paths.extend(below.map(|path| [vec![name.clone()], path].concat()));
        }
        if !name.starts_with(UNNAMED_MEMBER) {
            paths.push(vec![name]);
        }
    }
    paths
}

/// bindgen appends an underscore to a keyword.
fn c_path(path: &[String]) -> String {
    let named = path.iter().filter(|name| !name.starts_with(UNNAMED_MEMBER));
    named
        .map(|name| name.trim_end_matches('_'))
        .collect::<Vec<_>>()
        .join(".")
}

fn field_name(field: &Field) -> String {
    field.ident.iter().map(ToString::to_string).collect()
}

fn type_name(field: &Field) -> Option<String> {
    match &field.ty {
        Type::Path(ty) => Some(ty.path.segments.last()?.ident.to_string()),
        _ => None,
    }
}
