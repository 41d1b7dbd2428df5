/** The ids that a key's effects have had, in this run and in earlier ones. */
import { type Effect, isWait, type KeyRecord, type Trace, UNREQUESTED, WHOLE } from '../model/record.js'
import { stepIdOf } from './step-id.js'

/** An id that a provider may have got. */
export interface UsedId {
  readonly id: string
  readonly reference: string | undefined
  /** Undefined for an operation id. */
  readonly step: string | undefined
  /** Of the run that used it. */
  readonly operationId: string
  /** `replaced`: its step went on under a new id. An operation id has the state of its work as a whole. */
  readonly state: Effect['state'] | 'replaced'
}

/** Every effect that the key has had, oldest first. Plain work is there only if it was replaced, or closed in doubt. */
export function tracesOf({ trail, effects, operationId, claimedAt }: KeyRecord): Trace[] {
  const live = effects
    .filter(({ name }) => name !== WHOLE)
    .map(({ name, kind, state, firstStartedAt = claimedAt, endedAt, reference, renewals, counts, error, wakesAt }) => {
      return {
        name,
        kind,
        state,
        operationId,
        startedAt: firstStartedAt,
        endedAt,
        reference,
        renewals,
        counts,
        error,
        wakesAt,
      }
    })
  const isPast = (past: Trace): boolean =>
    past.operationId !== operationId || !live.some(({ name }) => name === past.name)
  return [...trail.filter(isPast), ...live]
}

export function idOf(
  { hasOldStepIds }: KeyRecord,
  { operationId, name, renewals }: Pick<Trace, 'operationId' | 'name' | 'renewals'>,
): string {
  return name === WHOLE ? operationId : stepIdOf({ operationId, hasOldStepIds }, name, renewals)
}

/** The key's own operation id comes first. A wait has no id that anybody outside could know. */
export function idsOf(record: KeyRecord): UsedId[] {
  const { operationId } = record
  const traces = tracesOf(record).filter((trace) => !isWait(trace))
  const isOwn = (trace: Trace): boolean => trace.name === WHOLE && trace.operationId === operationId
  const state = wholeStateOf(record, traces.find(isOwn))
  const ids: UsedId[] = [{ id: operationId, reference: undefined, step: undefined, operationId, state }]
  for (const trace of traces.filter((one) => !isOwn(one))) {
    const about = { step: trace.name || undefined, operationId: trace.operationId }
    for (let renewals = 0; renewals < trace.renewals; renewals++) {
      ids.push({ id: idOf(record, { ...trace, renewals }), reference: undefined, ...about, state: 'replaced' })
    }
    ids.push({ id: idOf(record, trace), reference: trace.reference, ...about, state: trace.state })
  }
  return ids
}

/** An id is the same in either case, with or without hyphens. */
export function plainId(id: string): string {
  return id.trim().toLowerCase().replaceAll('-', '')
}

function wholeStateOf({ state, cancel, fingerprint }: KeyRecord, closed: Trace | undefined): UsedId['state'] {
  if (state === 'completed') return 'done'
  if (state === 'released' || fingerprint === UNREQUESTED) return 'no-effect'
  if (state === 'cancelled') return closed?.state ?? (cancel?.undoes ? 'no-effect' : 'in-doubt')
  return state === 'unknown' ? 'in-doubt' : state === 'running' ? 'running' : 'waiting'
}
