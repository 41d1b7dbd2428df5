/** What a caller may learn of its own key, without running anything. */
import { readFenced } from '../../engine/claiming/aliases.js'
import { otherServiceAdvice } from '../../engine/claiming/service.js'
import { aliasesOf, type HeaderOf, storedTenant } from '../../engine/claiming/tenant-names.js'
import type { Engine } from '../../engine/engine.js'
import { isStorableName } from '../../engine/storage/store.js'
import { current } from '../../model/claims.js'
import type { KeyRecord, State } from '../../model/record.js'
import type { RoutePolicy } from '../policy.js'
import { type Caller, namesOf, tenantNameOf } from '../request.js'
import { lastAfterRedirects } from './redirects.js'

/** The key is taken by another service, so this one can neither speak for it nor say that it is unused. */
export class OtherServiceError extends Error {
  override readonly name = 'OtherServiceError'
  readonly code = 'IDEMPOTENCY_OTHER_SERVICE'
}

export class NoTenantError extends TypeError {}

/** Of two records under two of a tenant's names, the one that says more about an effect counts. */
const WEIGHT: readonly State[] = ['released', 'cancelled', 'running', 'paused', 'waiting', 'unknown', 'completed']

/** Undefined if the caller has no such key under any of its names. Rejects if the store fails or is stopped. */
export async function stateOf(
  engine: Engine,
  policy: RoutePolicy,
  caller: Caller,
  key: string,
  header: HeaderOf,
): Promise<State | undefined> {
  const { service, tools } = engine
  const name = tenantNameOf(caller.tenant)
  const tenant = name === undefined ? undefined : storedTenant(name, policy.naming, header)
  if (name === undefined || tenant === undefined) throw new NoTenantError('stateOf needs the tenant whose key it is')
  if (!isStorableName(key)) return undefined

  const tenants = namesOf(name, caller)
  const aliases = aliasesOf(tenants, policy.naming, [...policy.nearNamings, ...(await engine.allNamings())], header)
  // The read is fenced, so that "released" is never said of a transaction that can still commit.
  const read = (under: string): Promise<KeyRecord | undefined> =>
    readFenced(tools.records, { tenant: under, key }).then(current)
  const found = await Promise.all([
    read(tenant),
    ...aliases.map(async (alias) => {
      const record = await read(alias.tenant)
      const isCallers = record && !service.disowns(record) && (!record.rules || record.rules.naming === alias.naming)
      return isCallers ? record : undefined
    }),
  ])

  const [record] = found
    .filter((one) => one !== undefined)
    .sort((one, other) => WEIGHT.indexOf(other.state) - WEIGHT.indexOf(one.state))
  if (!record) return undefined
  if (!service.owns(record)) throw new OtherServiceError(otherServiceAdvice(record, service.name))
  return (await lastAfterRedirects(engine, await engine.answering(record))).state
}
