//! Checking a mirror against the apiservers, and both against etcd.
//!
//! A mirror is only as right as the watch that fed it. If an apiserver's cache misses a deletion, no
//! later event says so, and the object would stay in our answers after that apiserver is gone.
//!
//! So we list the metadata of the collection, from another apiserver if there is one, and compare
//! names, uids and revisions. The list is at exactly the mirror's revision, so that writes in flight
//! are in neither. It may come from a faulty cache itself, so a difference alone is no evidence against the
//! mirror. etcd settles each one.

use tracing::{debug, error, warn};

use super::{
    budget::Purpose, context::MirrorContext, failure::Failure, live::Live, machine::Judgement,
    metrics::VerificationResult, pages::read_pages, source::Source,
};
use crate::{
    api::{Revision, object::Key},
    cache::{Blame, Comparison, Difference, Store},
    upstream::{Preference, Target},
};

/// A page of this size needs no room in the budget, so that a full cache can still be verified.
const FREE_PAGE_BYTES: usize = 1 << 20;

pub struct Verification {
    pub verdict: ListVerdict,
    /// The apiserver that was asked, if one could be.
    pub apiserver: Option<Target>,
}

pub enum ListVerdict {
    Equal,
    MirrorWrong(Difference),
    /// etcd no longer has the object, and the list is too new to say since when.
    MirrorOutdated(Key),
    ApiserverWrong(Key),
    /// They differ, and nothing says which is right.
    Unsettled(Key),
    Failed,
}

/// The differences between a snapshot of the mirror and a list.
struct Listed {
    differences: Vec<Difference>,
    revision: Revision,
}

/// `suspect` is the apiserver that fed the mirror. It is asked only if there is no other.
pub async fn verify(
    context: &MirrorContext,
    live: &Live,
    suspect: Option<&Target>,
) -> Verification {
    let preference = suspect.map_or(Preference::Any, Preference::Against);
    let Ok(link) = context.upstream.link(preference).await else {
        return Verification { verdict: ListVerdict::Failed, apiserver: None };
    };
    let source = Source::new(&link, &live.schema);
    let verdict = match compare(context, live, source).await {
        Ok(verdict) => verdict,
        Err(failure) => {
            debug!(%failure, "a verification failed");
            ListVerdict::Failed
        }
    };
    verdict.log(link.apiserver());
    Verification { verdict, apiserver: Some(link.apiserver().clone()) }
}

/// Refuses a new fill that has the same fault as the mirror that it is to replace.
pub async fn check_refill(
    source: Source<'_>,
    store: &Store,
    fault: &Difference,
) -> Result<(), Failure> {
    if !fault.stands_in(store) {
        return Ok(());
    }
    match blame(source, fault, store.revision).await? {
        Some(Blame::List | Blame::Neither) => Ok(()),
        _ => Err(Failure::Wrong(fault.key.clone())),
    }
}

impl ListVerdict {
    pub fn judgement(&self) -> Judgement {
        match self {
            Self::Equal | Self::ApiserverWrong(_) => Judgement::Right,
            Self::MirrorWrong(difference) => Judgement::Wrong(difference.key.clone()),
            Self::MirrorOutdated(_) => Judgement::Outdated,
            Self::Unsettled(_) => Judgement::Disputed,
            Self::Failed => Judgement::Unknown,
        }
    }

    pub fn result(&self) -> VerificationResult {
        match self {
            Self::Equal => VerificationResult::Equal,
            Self::MirrorWrong(_) => VerificationResult::MirrorWrong,
            Self::ApiserverWrong(_) => VerificationResult::ApiserverWrong,
            Self::MirrorOutdated(_) | Self::Unsettled(_) => VerificationResult::Unsettled,
            Self::Failed => VerificationResult::Failed,
        }
    }

    pub fn differing_object(&self) -> Option<&Key> {
        match self {
            Self::Equal | Self::Failed => None,
            Self::MirrorWrong(difference) => Some(&difference.key),
            Self::MirrorOutdated(key) | Self::ApiserverWrong(key) | Self::Unsettled(key) => {
                Some(key)
            }
        }
    }

    fn log(&self, apiserver: &Target) {
        let Some(object) = self.differing_object() else { return };
        match self {
            Self::MirrorWrong(_) => {
                error!(?object, "the mirror differs from etcd, so agents must list again");
            }
            Self::MirrorOutdated(_) => {
                warn!(
                    ?object,
                    "the mirror holds an object that has been deleted; filling it again"
                );
            }
            Self::ApiserverWrong(_) => {
                warn!(?object, %apiserver, "an apiserver's cache differs from etcd; restart that apiserver");
            }
            _ => {
                warn!(?object, %apiserver, "the mirror differs from an apiserver, and is kept; check that our account may `get` the resource");
            }
        }
    }
}

async fn compare(
    context: &MirrorContext,
    live: &Live,
    source: Source<'_>,
) -> Result<ListVerdict, Failure> {
    let ours = live.cache().snapshot();
    let listed = match list(context, live, source, &ours, Some(ours.revision)).await {
        // The resource has been so quiet that etcd has compacted our revision.
        Err(Failure::Gap(_)) => list(context, live, source, &ours, None).await?,
        listed => listed?,
    };
    if listed.revision < ours.revision {
        return Err(Failure::Busy("the list is older than the mirror".into()));
    }

    let mut wrong_in_list = None;
    let mut deleted = None;
    let mut unsettled = None;
    for difference in listed.differences {
        let blame = blame(source, &difference, ours.revision).await?;
        let still_stands = difference.stands_in(live.cache().store());
        match blame {
            Some(Blame::Store) => return Ok(ListVerdict::MirrorWrong(difference)),
            Some(Blame::List) => wrong_in_list = Some(difference.key),
            Some(Blame::Neither) => {}
            // The watch has brought a write since, which explains the difference or has mended it.
            _ if !still_stands => {}
            Some(Blame::StoreUnlessJustDeleted) if listed.revision == ours.revision => {
                return Ok(ListVerdict::MirrorWrong(difference));
            }
            Some(Blame::StoreUnlessJustDeleted) => deleted = Some(difference.key),
            None => unsettled = Some(difference.key),
        }
    }
    Ok(match (unsettled, deleted, wrong_in_list) {
        (Some(key), _, _) => ListVerdict::Unsettled(key),
        // A fill from this apiserver would trade a doubt for a certain fault.
        (None, Some(key), Some(_)) => ListVerdict::Unsettled(key),
        (None, Some(key), None) => ListVerdict::MirrorOutdated(key),
        (None, None, Some(key)) => ListVerdict::ApiserverWrong(key),
        (None, None, None) => ListVerdict::Equal,
    })
}

async fn list(
    context: &MirrorContext,
    live: &Live,
    source: Source<'_>,
    ours: &Store,
    at: Option<Revision>,
) -> Result<Listed, Failure> {
    let schema = live.schema.of_metadata();
    let mut comparison = Comparison::with(ours);
    let take = |object| {
        comparison.push(&object);
        0
    };
    let mut held = context.budget.charge_for(Purpose::List);
    let charge = |bytes: usize| held.set(bytes.saturating_sub(FREE_PAGE_BYTES));
    let revision = read_pages(source.of_metadata(), &schema, at, take, charge).await?;
    Ok(Listed { differences: comparison.finish(), revision })
}

/// `None` if we may not ask etcd, and the difference does not speak for itself.
async fn blame(
    source: Source<'_>,
    difference: &Difference,
    complete_to: Revision,
) -> Result<Option<Blame>, Failure> {
    match source.version_in_etcd(&difference.key).await {
        Ok(in_etcd) => Ok(Some(difference.blame(in_etcd, complete_to))),
        Err(Failure::Refused(_)) => Ok(difference.blame_without_etcd()),
        Err(failure) => Err(failure),
    }
}
