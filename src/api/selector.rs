//! Which objects a request selects: its namespace, labels and fields as one conjunction.

use super::{fields::FieldTerm, object::Object, schema::Schema};

/// Something that an object has a value for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Attribute {
    Name,
    Namespace,
    /// A position in [`Schema::fields`].
    Field(usize),
    Label(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Operator {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    DoesNotExist,
    GreaterThan(i64),
    LessThan(i64),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Requirement {
    pub attribute: Attribute,
    pub operator: Operator,
}

impl Requirement {
    pub fn holds_for(&self, value: Option<&[u8]>) -> bool {
        let among = |values: &[String]| values.iter().any(|v| Some(v.as_bytes()) == value);
        let number = || str::from_utf8(value?).ok()?.parse::<i64>().ok();
        match &self.operator {
            Operator::In(values) => among(values),
            Operator::NotIn(values) => !among(values),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::GreaterThan(bound) => number().is_some_and(|n| n > *bound),
            Operator::LessThan(bound) => number().is_some_and(|n| n < *bound),
        }
    }
}

/// Requirements that must all hold, in a canonical order so that equal selectors share a feed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selector {
    requirements: Vec<Requirement>,
}

impl Selector {
    /// `None` if upstream would refuse the scope or a field label, or only it can evaluate them.
    pub fn resolve(
        schema: &Schema,
        namespace: Option<&str>,
        labels: &[Requirement],
        fields: &[FieldTerm],
    ) -> Option<Self> {
        let mut requirements = labels.to_vec();
        if let Some(namespace) = namespace {
            let attribute = schema.namespaced.then_some(Attribute::Namespace)?;
            requirements
                .push(Requirement { attribute, operator: Operator::In(vec![namespace.into()]) });
        }
        for term in fields {
            let attribute = match term.label.as_str() {
                "metadata.name" => Attribute::Name,
                "metadata.namespace" if schema.namespaced => Attribute::Namespace,
                label => Attribute::Field(schema.fields.iter().position(|f| f.label == label)?),
            };
            let values = vec![term.value.clone()];
            let operator = if term.equal { Operator::In(values) } else { Operator::NotIn(values) };
            requirements.push(Requirement { attribute, operator });
        }
        requirements.sort();
        requirements.dedup();
        Some(Self { requirements })
    }

    pub fn matches(&self, object: &Object) -> bool {
        self.requirements
            .iter()
            .all(|requirement| requirement.holds_for(object.value(&requirement.attribute)))
    }

    /// Whether it selects all of one namespace, or everything.
    pub fn is_only_a_namespace(&self) -> bool {
        match self.requirements.len() {
            0 => true,
            1 => self.required(&Attribute::Namespace).is_some(),
            _ => false,
        }
    }

    /// The terms of the form `attribute = value`, which an index can answer.
    pub fn equalities(&self) -> impl Iterator<Item = (&Attribute, &str)> {
        self.requirements.iter().filter_map(|requirement| match &requirement.operator {
            Operator::In(values) if values.len() == 1 => {
                Some((&requirement.attribute, values.first()?.as_str()))
            }
            _ => None,
        })
    }

    /// The one value that `attribute` must have, if there is one.
    pub fn required(&self, attribute: &Attribute) -> Option<&str> {
        self.equalities().find(|(candidate, _)| *candidate == attribute).map(|(_, value)| value)
    }
}
