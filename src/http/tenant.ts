import { isStorableName } from '../engine/storage/store.js'
import type { StoredResponse } from './response.js'

export type TenantName = string | number | bigint | null | undefined

/** Who sent a request. */
export interface Caller {
  /** Set for a tenant that anybody could have made up. All such have one share of the memory. */
  readonly isStranger?: boolean | undefined
  readonly tenant: TenantName
  /** The names that this same caller had under earlier settings. The keys that it used then still count. */
  readonly formerTenants?: readonly TenantName[] | undefined
  /**
   * Set where a tenant can be a credential, so that a successor looks like a stranger. `rotating`: this tenant is one.
   * `lasting`: this tenant is not, but the store may hold keys of tenants that were.
   */
  readonly identity?: 'rotating' | 'lasting' | undefined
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
const ACCIDENTS = new Set(['undefined', 'null', 'NaN', '[object Object]', '[object Promise]'])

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
