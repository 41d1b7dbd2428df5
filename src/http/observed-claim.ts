/** One try to record a request in observe mode. Whatever its key holds, the request runs. */

import type { WorkRequest } from '../engine/claiming/request.js'
import { markBeside } from '../engine/claiming/rotation.js'
import type { Engine } from '../engine/engine.js'
import type { Finding } from '../engine/events.js'
import type { Attempt } from '../engine/running/attempt.js'
import { current, pin, recordUntrackedRun } from '../model/claims.js'
import type { KeyRecord } from '../model/record.js'
import { decide, keyOfReuse } from './deciding.js'
import type { Hosts } from './redirects.js'
import { statusIn } from './response.js'

export interface ObservedClaim {
  /** Undefined if no outcome could change the record, as when it has a success already. */
  readonly attempt?: Attempt
  /** What `enforce` would have had against the request. */
  readonly finding: Finding | undefined
}

/** A request goes round again when it gets a key of its own, or the record changes under it. */
const MOST_ROUNDS = 8

/** The request, as observe mode claims it. Its work may be under way already, under `operationId`. */
export function asObserved(engine: Engine, request: WorkRequest, operationId: string): WorkRequest {
  const isRejection = (record: KeyRecord): boolean => {
    const beginning = engine.payloads.beginningOf(record)
    return beginning !== undefined && (statusIn(beginning) ?? 0) >= 400
  }
  return {
    ...request,
    wait: false,
    mayClaim: true,
    terms: { ...request.terms, resumable: false, transactional: false, repeatableMs: 0 },
    observed: { operationId, isRejection },
  }
}

/** Undefined if the store is not available. It may also reject for that. */
export async function claimObserved(
  engine: Engine,
  hosts: Hosts,
  given: WorkRequest,
): Promise<ObservedClaim | undefined> {
  const keep = (record: KeyRecord, now: number): KeyRecord | undefined => pin(record, given.terms.retentionMs, now)
  let request = given
  let finding: Finding | undefined
  for (let round = 0; round < MOST_ROUNDS; round++) {
    const decision = await decide(engine, hosts, request)
    const { kind } = decision
    if (kind === 'run') {
      const { attempt } = decision
      if (given.rotation && !request.rotation) {
        await markBeside(engine.tools.records, attempt.claimed, request, given.rotation).catch((error) => {
          void attempt.withdraw()
          throw error
        })
      }
      return { attempt, finding: attempt.claimed.attempt?.continues ? 'ranTwice' : finding }
    }
    if (kind === 'unavailable') return undefined
    if (kind === 'unreadable') break
    if (kind === 'other-service') return { finding: 'reusedKey' }
    if (kind === 'other-credential') {
      // The earlier credential's key may yet be freed, so this one is recorded as well, and joins that key's marker.
      request = { ...request, rotation: undefined }
      finding = 'ranTwice'
    } else if (kind !== 'different-request') {
      if (decision.record && kind !== 'completed') await amend(engine, decision.record, recordUntrackedRun)
      // A stranger's rejection that was too large to store is kept only briefly, and this duplicate may pay.
      if (kind === 'completed' && !decision.record.payload) await amend(engine, decision.record, keep)
      return { finding: 'ranTwice' }
    } else {
      const first = await amend(engine, decision.record, keep)
      if (!first?.pinned || first.fingerprint !== decision.record.fingerprint) continue
      request = { ...request, key: await keyOfReuse(request, first), sentKey: given.key }
      finding = 'reusedKey'
    }
  }
  return { finding: 'unrecorded' }
}

async function amend(
  { tools: { records } }: Engine,
  id: KeyRecord,
  change: (record: KeyRecord, now: number) => KeyRecord | undefined,
): Promise<KeyRecord | undefined> {
  const amended = await records.update(await records.read(id), (seen) => {
    const record = current(seen)
    return record && change(record, seen.now)
  })
  return current(amended)
}
