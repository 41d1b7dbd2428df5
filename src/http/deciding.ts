/** Which record answers a request. It is its key's, unless the request follows a redirect or once reused the key. */
import type { Decision } from '../engine/claiming/decider.js'
import { preparation, type WorkRequest } from '../engine/claiming/request.js'
import type { Engine } from '../engine/engine.js'
import type { KeyRecord } from '../model/record.js'
import { derivedKey, type Hosts, isRedirect, keyAfterRedirects, MOST_HOPS } from './redirects.js'

export async function decide<Client>(
  engine: Engine<Client>,
  hosts: Hosts,
  request: WorkRequest,
): Promise<Decision<Client>> {
  const sentKey = request.sentKey ?? request.key
  let asked = request
  let decision = await engine.decide(asked)
  for (let hops = 0; hops < MOST_HOPS; hops++) {
    // After a redirect that changes only the host, the request that follows looks like a retry.
    if (decision.kind !== 'different-request' && decision.kind !== 'completed') break
    const { kind, record } = decision
    let key: string | undefined
    try {
      if (isRedirect(engine, record)) key = await keyAfterRedirects(engine, request, hosts, record)
      if (kind === 'different-request' && record.pinned) key ??= await keyOfEarlierReuse(engine, asked, record)
    } catch {
      return { kind: 'unavailable' }
    }
    if (key === undefined) break
    asked = { ...request, key, sentKey }
    decision = await engine.decide(asked)
  }
  return decision
}

/**
 * In observe mode, a request runs although `first` has its key. It is recorded under a key of its own, because a retry
 * that heard "this key is reused" would be sent again under a new key.
 */
export async function keyOfReuse(request: WorkRequest, first: KeyRecord): Promise<string> {
  await preparation(request, first)
  // The first record's rules never change, while the route's may.
  const [fingerprint = request.fingerprint] = request.fingerprintsUnder?.(first.rules) ?? []
  return derivedKey(first.key, `reused ${fingerprint}`)
}

/** Undefined unless this very request once ran under the key that `first` has. */
async function keyOfEarlierReuse(engine: Engine, request: WorkRequest, first: KeyRecord): Promise<string | undefined> {
  const key = await keyOfReuse(request, first)
  for (const tenant of new Set([request.tenant, first.tenant])) {
    const own = await engine.peek({ tenant, key })
    if (own && (own.state !== 'released' || own.pinned)) return key
  }
  return undefined
}
