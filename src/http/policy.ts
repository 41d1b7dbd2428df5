import { namingOf } from '../engine/claiming/tenant-names.js'
import type { KeyInfo } from '../engine/key-info.js'
import { checkFunction, toFlag } from '../engine/options.js'
import { type ResolvedPolicy, resolvePolicy, WORK_POLICY_NAMES, type WorkPolicy } from '../engine/work/policy.js'
import type { Outcome, Rules } from '../model/record.js'
import { freeingRejections } from './path-key.js'
import { type Profile, type ProfileName, profiles, resolveProfile } from './profiles.js'
import type { ResponseInput, StoredResponse } from './response.js'

/** Overrules what a response's status would mean. Undefined leaves it to the profile; a throw holds the key. */
export type Classify = (response: StoredResponse) => Outcome | undefined | Promise<Outcome | undefined>

export type Lookup = (key: KeyInfo) => Promise<ResponseInput | undefined>

/** Set on the guard for all its routes, or on one route. */
export interface Policy extends WorkPolicy, ModeOptions {
  /** Default `ietf`. */
  readonly profile?: ProfileName | Profile | undefined
  readonly classify?: Classify | undefined
  /** Request headers that choose an account, such as `host`. They join the profile's own. */
  readonly tenantHeaders?: readonly string[] | undefined
  /** The body's field that carries the key: a top-level name, or a JSON pointer such as `/idempotency_key`. */
  readonly keyField?: string | undefined
  /** Request headers that are part of the request, such as an API version. With another value, a key is reused. */
  readonly compareHeaders?: readonly string[] | undefined
}

export const POLICY_NAMES = [
  ...WORK_POLICY_NAMES,
  'profile',
  'classify',
  'tenantHeaders',
  'mode',
  'tenantModes',
  'keyField',
  'compareHeaders',
] as const

/** A function that gives a string or a whole number, or the JSON pointer of the body's field that has it. */
export type Unique<Request> = string | ((request: Request, json: Record<string, unknown>) => unknown)

/** With the options that make sense for one route alone. */
export interface OwnPolicy extends Policy {
  /** The key is the method and the path, which holds the caller's own id. A clear rejection releases it. */
  readonly keyFromPath?: boolean | undefined
  readonly unique?: Unique<never> | undefined
}

export const OWN_POLICY_NAMES = [...POLICY_NAMES, 'keyFromPath', 'unique'] as const

export interface RoutePolicy extends ResolvedPolicy {
  readonly profile: Profile
  readonly classify: Classify | undefined
  readonly modes: Modes
  /** The profile's header, in lower case. */
  readonly keyHeader: string
  readonly keyField: string | undefined
  readonly unique: Unique<never> | undefined
  readonly rules: Rules
  readonly naming: string
  /** The namings that this route would have with another built-in profile, or with no account headers. */
  readonly nearNamings: readonly string[]
}

const STRIPE_HEADERS = profiles.stripe.tenantHeaders ?? []

/** The namings of the built-in profiles. */
export const USUAL_NAMINGS: readonly string[] = ['', namingOf(undefined, STRIPE_HEADERS)]

export function resolveRoutePolicy(
  shared: Policy,
  own: OwnPolicy,
  namespace: string | undefined,
  hasTransactions: boolean,
): RoutePolicy {
  const keyFromPath = toFlag('keyFromPath', own.keyFromPath)
  const chosen = resolveProfile(own.profile ?? shared.profile ?? 'ietf')
  const profile = keyFromPath ? freeingRejections(chosen) : chosen
  const classify = own.classify ?? shared.classify
  checkFunction('classify', classify)
  const headers = own.tenantHeaders ?? shared.tenantHeaders ?? []
  if (!Array.isArray(headers) || !headers.every((name) => /^[\w-]+$/.test(name))) {
    throw new TypeError("tenantHeaders is not a list of headers' names: write tenantHeaders: ['host']")
  }
  const withEachProfile = [headers, [...headers, ...STRIPE_HEADERS]].map((names) => namingOf(undefined, names))
  const naming = namingOf(namespace, [...(profile.tenantHeaders ?? []), ...headers])
  const compared = comparedHeaders(own.compareHeaders ?? shared.compareHeaders ?? [])
  const keyField = own.keyField ?? (keyFromPath ? undefined : shared.keyField)
  if (keyFromPath && keyField !== undefined)
    throw new TypeError('keyFromPath and keyField cannot both be set: keep one')
  if (keyField !== undefined) checkKeyField(keyField)
  const { unique } = own
  if (unique !== undefined && typeof unique !== 'function' && !isOneField(unique)) {
    throw new TypeError(
      `unique is ${JSON.stringify(unique)}: write (request, json) => json.orderId, or a JSON pointer such as /order/id`,
    )
  }
  let resolved = resolvePolicy(shared, own, hasTransactions)
  // The same request under another key must compare as the same.
  if (unique !== undefined && keyField !== undefined && !resolved.ignore.includes(keyField)) {
    resolved = resolvePolicy(shared, { ...own, ignore: [...resolved.ignore, keyField] }, hasTransactions)
  }
  return {
    ...resolved,
    profile,
    classify,
    modes: new Modes(shared, own),
    keyHeader: profile.header.toLowerCase(),
    keyField,
    unique,
    rules: { naming, ignore: resolved.ignore, ...(compared.length > 0 && { headers: compared }) },
    naming,
    nearNamings: [...new Set([...USUAL_NAMINGS, ...withEachProfile])],
  }
}

/** A credential rotates, and a signature or a trace changes, between a request and its retry. */
const CHANGES_ON_RETRY = /authorization|cookie|api-?key|secret|password|(^|-)(token|signature|traceparent|date)$/

/** In one order and spelling. Throws on a header that would make a retry look like another request. */
export function comparedHeaders(given: readonly string[]): string[] {
  if (!Array.isArray(given) || !given.every((name) => typeof name === 'string' && /^[\w.-]+$/.test(name))) {
    throw new TypeError("compareHeaders is not a list of headers' names: write compareHeaders: ['api-version']")
  }
  const names = [...new Set(given.map((name) => name.toLowerCase()))].sort()
  const changing = names.find((name) => CHANGES_ON_RETRY.test(name) && !/version/.test(name))
  if (changing === undefined) return names
  throw new RangeError(`${changing} cannot be compared: a true retry may carry another value, and would be refused`)
}

function isOneField(field: unknown): boolean {
  // A name with a dot or a slash in it is likely to be meant as a path.
  return typeof field === 'string' && /^((\/[^/*\s][^/*]*)+|[^/.*\s]+)$/.test(field) && field === field.trim()
}

export function checkKeyField(field: string): void {
  if (isOneField(field)) return
  throw new RangeError(
    `keyField is ${JSON.stringify(field)}: write one field's name, or a JSON pointer such as /payment/idempotency_key`,
  )
}

/** From the loosest to the strictest. */
export const MODES = ['exempt', 'observe', 'optional', 'enforce'] as const

/**
 * `enforce`: every request needs a key. `optional`: one with a key is guarded, and one without runs. `observe`: every
 * request runs, and its key is recorded. `exempt`: the route is left alone.
 */
export type Mode = (typeof MODES)[number]

/** A tenant cannot be exempt, since its name has to be asked for. */
export type TenantMode = Exclude<Mode, 'exempt'>

export interface ModeOptions {
  /** Default `enforce`. */
  readonly mode?: Mode | undefined
  /** Tenants that have another mode, by their name. It holds on every route that is not exempt. */
  readonly tenantModes?: Readonly<Record<string, TenantMode>> | undefined
}

/** Which mode a request to one route is in. */
export class Modes {
  readonly usual: Mode
  private readonly byTenant: ReadonlyMap<string, TenantMode>
  private readonly guardsSomeTenant: boolean

  constructor(shared: ModeOptions, own: ModeOptions) {
    this.usual = checked('mode', own.mode ?? shared.mode ?? 'enforce', MODES)
    this.byTenant = new Map([...entriesOf(shared), ...entriesOf(own)])
    this.guardsSomeTenant = [...this.byTenant.values()].some((mode) => mode !== 'observe')
  }

  get hasTenants(): boolean {
    return this.byTenant.size > 0
  }

  /** `usual` is the route's mode. `hasFailed`: the tenant could not be asked for, so it may be any. */
  of(tenant: string | undefined, hasFailed: boolean, usual = this.usual): Mode {
    if (usual === 'exempt' || !this.hasTenants) return usual
    if (tenant !== undefined) return this.byTenant.get(tenant) ?? usual
    // A guarded tenant's retry must not run again just because nobody can say that it is theirs.
    return hasFailed && usual === 'observe' && this.guardsSomeTenant ? 'optional' : usual
  }
}

export function stricterOf(one: Mode, other: Mode): Mode {
  return MODES.indexOf(one) > MODES.indexOf(other) ? one : other
}

function entriesOf({ tenantModes = {} }: ModeOptions): [string, TenantMode][] {
  if (![Object.prototype, null].includes(Object.getPrototypeOf(tenantModes ?? 0))) {
    throw new TypeError("tenantModes is not an object of names: write tenantModes: { 'merchant-1': 'observe' }")
  }
  const allowed = MODES.filter((mode) => mode !== 'exempt')
  return Object.entries(tenantModes).map(([tenant, mode]) => [tenant, checked(`The mode of ${tenant}`, mode, allowed)])
}

function checked<Given extends Mode>(what: string, mode: Given, allowed: readonly Mode[]): Given {
  if (allowed.includes(mode)) return mode
  throw new RangeError(`${what} is ${JSON.stringify(mode)}: write one of ${allowed.join(', ')}`)
}
