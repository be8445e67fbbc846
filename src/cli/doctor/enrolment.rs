//! What `doctor` says of an installation with enrolment.

use super::Findings;
use crate::enroll::{Installation, Survey};

impl Findings {
    pub(super) fn check_enrolment(&mut self, installation: &Installation, survey: &Survey) {
        let (
            Installation { namespace, name, .. },
            Survey { relays_ready, relays_wanted, enrolled, .. },
        ) = (installation, survey);
        let relays = format!("{relays_ready} of {relays_wanted} relays are ready");
        match relays_ready == relays_wanted {
            true => self.pass(relays),
            false => self.fail(
                relays,
                format!("see `kubectl -n {namespace} logs -l kube-levee.io/relay={name}`"),
            ),
        }
        match (survey.is_turned_on, survey.webhook_is_reached) {
            (true, true) => self.pass("the apiserver reaches the webhook"),
            (true, false) => self.fail(
                "the apiserver does not reach the webhook, so new pods are not enrolled",
                format!("check that {name}-enroll is ready, and let the control plane reach enroll.webhookPort on the nodes"),
            ),
            (false, _) => self.warn(
                "enrolment is turned off, but its relays are still there",
                format!("run `kube-levee enroll --give-back --installation {namespace}/{name}`"),
            ),
        }
        let others: usize = survey.others.values().map(Vec::len).sum();
        self.pass(format!("{enrolled} of {} agent pods are enrolled", enrolled + others));
        for (why, pods) in &survey.others {
            let (count, example) = (pods.len(), pods.first().map_or("", String::as_str));
            let why = why.escape_debug().to_string().replace('\\', "");
            self.warn(format!("{count} not enrolled, such as {example}: {why}"), "a pod is enrolled only when it is created, so restart it once nothing stands in the way");
        }
    }
}
