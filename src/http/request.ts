/** What an adapter tells the flow of a request, and of who sent it. */
import type { AfterClaim } from '../engine/claiming/request.js'
import type { Hold } from '../engine/semaphore.js'
import { isStorableName } from '../engine/storage/store.js'
import type { Body } from '../fingerprint/request.js'
import type { Refusal } from './answer/refusals.js'
import type { MakeRoom } from './memory/collector.js'
import type { Speller } from './path-key.js'
import type { Mode } from './policy.js'
import type { NodeResponse, StoredResponse } from './response.js'

/** `busy` is for a body that got no room. */
export type BodyReading = Body | 'too-large' | 'incomplete' | 'busy'

/** A request, as an adapter translates it. */
export interface GuardedRequest {
  readonly method: string
  /** The path and the query. */
  readonly url: string
  /** Node's response, where there is one. A large answer is then counted until it has left, and not only until it is made. */
  readonly res?: NodeResponse | undefined
  /**
   * The room of a body that was read before its tenant was known.
   * @internal
   */
  readonly hold?: Hold | undefined
  /**
   * Set by the route once it has decided, for the request's log.
   * @internal
   */
  keyed?: RequestKey | undefined
  /**
   * Set while no work can run. A request that would have claimed its key gets this answer, and any other its usual one.
   * @internal
   */
  readonly insteadOfClaim?: Refusal | undefined
  /**
   * Set where the gateway has chosen the mode, which it does by the path.
   * @internal
   */
  readonly mode?: Mode | undefined
  /**
   * Asked before the key is looked up. With a refusal, it is not.
   * @internal
   */
  readonly beforeClaim?: (() => Promise<Refusal | undefined>) | undefined
  /** @internal */
  readonly afterClaim?: AfterClaim | undefined
  /**
   * Set on a route with `keyFromPath`.
   * @internal
   */
  speller?: Speller | undefined
  /**
   * Set on a route whose `unique` is a function.
   * @internal
   */
  askUnique?: AskUnique | undefined
  /** By lower-case name. Repeated values are joined by ", ". */
  header(name: string): string | undefined
  /**
   * Called only once the headers are in order. `makeRoom` is for a body that states no length. With `runsAnyway`, the
   * handler must still get all of a body that is too large, or gets no room.
   */
  body(limit: number, makeRoom: MakeRoom, runsAnyway: boolean): BodyReading | Promise<BodyReading>
}

export type AskUnique = (json: Record<string, unknown>) => unknown

export type TenantName = string | number | bigint | null | undefined

/** Who sent a request. */
export interface Caller {
  /** Set for a tenant that anybody could have made up. All such have one share of the memory. */
  readonly isStranger?: boolean | undefined
  readonly tenant: TenantName
  /** The names that this same caller had under earlier settings. The keys that it used then still count. */
  readonly formerTenants?: readonly TenantName[] | undefined
  /** Why there is no tenant, where the mode may let the request through all the same. */
  readonly unnamed?: Unnamed | undefined
}

interface Unnamed {
  /** The question failed, so the caller may be any tenant. */
  readonly hasFailed: boolean
  /** Gives the answer, or throws the error, for a request that needs its tenant. */
  refuse(): StoredResponse
}

/** A fixed name, or a function of the authenticated request. With no tenant the answer is 401, and nothing runs. */
export type Tenant<Request> = string | ((request: Request) => TenantName | Promise<TenantName>)

/** What a template string makes of a missing value. All such callers would share one key space. */
export const ACCIDENTS = new Set(['undefined', 'null', 'NaN', '[object Object]', '[object Promise]'])

export function tenantResolver<Request>(
  tenant: Tenant<Request>,
): (request: Request) => TenantName | Promise<TenantName> {
  if (typeof tenant === 'function') return tenant
  if (typeof tenant === 'string' && isStorableName(tenant)) return () => tenant
  throw new TypeError('tenant is required: a function of the authenticated request, or a fixed name')
}

/** A caller's own name, and then its former ones. */
export function namesOf(name: string, { formerTenants = [] }: Caller): string[] {
  return [name, ...formerTenants.flatMap((other) => tenantNameOf(other) ?? [])]
}

/** The tenant's name as text. Undefined if the request has none. */
export function tenantNameOf(given: TenantName): string | undefined {
  if (given === undefined || given === null || given === '') return undefined
  if (!['string', 'number', 'bigint'].includes(typeof given)) {
    throw new TypeError(`tenant must return a string or a number, and returned a value of type ${typeof given}`)
  }
  const name = String(given)
  return ACCIDENTS.has(name) ? undefined : name
}

/** What a log can say of a request whose key was looked up. */
export interface RequestKey {
  readonly tenant: string
  readonly key: string
  /** Undefined if the key belongs to another request, or the store did not answer. */
  readonly operationId: string | undefined
}

/** Where an adapter leaves it, on the object that its framework hands to the handler. */
export const REQUEST_KEY: unique symbol = Symbol('unavez.key')
