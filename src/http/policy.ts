import type { Outcome } from '../core/model/record.js'
import { checkFunction } from '../core/options.js'
import { namingOf } from '../work/naming.js'
import { type ResolvedPolicy, resolvePolicy, WORK_POLICY_NAMES, type WorkPolicy } from '../work/policy.js'
import { type Profile, type ProfileName, profiles, resolveProfile } from './profiles.js'
import type { StoredResponse } from './response.js'

/** Overrules what a response's status would mean. Undefined leaves it to the profile; a throw holds the key. */
export type Classify = (response: StoredResponse) => Outcome | undefined | Promise<Outcome | undefined>

/** Set on the guard for all its routes, or on one route. */
export interface Policy extends WorkPolicy {
  /** Default `ietf`. */
  readonly profile?: ProfileName | Profile | undefined
  readonly classify?: Classify | undefined
  /** Request headers that choose an account, such as `host`. They join the profile's own. */
  readonly tenantHeaders?: readonly string[] | undefined
}

export const POLICY_NAMES = [...WORK_POLICY_NAMES, 'profile', 'classify', 'tenantHeaders'] as const

export interface RoutePolicy extends ResolvedPolicy {
  readonly profile: Profile
  readonly classify: Classify | undefined
  readonly naming: string
  /** The namings that this route would have with another built-in profile, or with no account headers. */
  readonly nearNamings: readonly string[]
}

const STRIPE_HEADERS = profiles.stripe.tenantHeaders ?? []

/** The namings of the built-in profiles. */
export const USUAL_NAMINGS: readonly string[] = ['', namingOf(undefined, STRIPE_HEADERS)]

export function resolveRoutePolicy(
  shared: Policy,
  own: Policy,
  namespace: string | undefined,
  hasTransactions: boolean,
): RoutePolicy {
  const profile = resolveProfile(own.profile ?? shared.profile ?? 'ietf')
  const classify = own.classify ?? shared.classify
  checkFunction('classify', classify)
  const headers = own.tenantHeaders ?? shared.tenantHeaders ?? []
  if (!Array.isArray(headers) || !headers.every((name) => /^[\w-]+$/.test(name))) {
    throw new TypeError("tenantHeaders is not a list of headers' names: write tenantHeaders: ['host']")
  }
  const withEachProfile = [headers, [...headers, ...STRIPE_HEADERS]].map((names) => namingOf(undefined, names))
  return {
    ...resolvePolicy(shared, own, hasTransactions),
    profile,
    classify,
    naming: namingOf(namespace, [...(profile.tenantHeaders ?? []), ...headers]),
    nearNamings: [...new Set([...USUAL_NAMINGS, ...withEachProfile])],
  }
}
