/** What a caller can do to a defined operation's key without running it: see its progress, signal it and cancel it. */
import { canonicalValue, fingerprintOf } from '../../fingerprint/canonical.js'
import { callOff, objectionToCancel } from '../../model/cancels.js'
import { current, type Unclaimed, unclaimed } from '../../model/claims.js'
import {
  awaitsNewId,
  type Cancel,
  type KeyRecord,
  openWait,
  type Snapshot,
  UNREQUESTED,
  WHOLE,
} from '../../model/record.js'
import { MOST_SIGNALS, type Receipt, receiveSignal, type Sent } from '../../model/waits.js'
import { afterCancel, cancelAdvice } from '../cancels.js'
import { otherServiceAdvice } from '../claiming/service.js'
import type { Engine } from '../engine.js'
import { checkName } from '../options.js'
import { hasRoomFor, TOO_LARGE } from '../storage/payloads.js'
import { signalSlot } from '../storage/slots.js'
import { UnreadableRecordError } from '../storage/store.js'
import { idsOf, plainId } from '../trail.js'
import type { Progress } from '../work/progress.js'
import { unstorable } from '../work/steps.js'
import { decodeValue, encodeValue } from '../work/values.js'
import { OnceError } from './errors.js'

/** One key of a defined operation. */
export interface Target {
  readonly name: string
  /** What the key gets as its record, if it has none. */
  readonly blank: Required<Unclaimed>
  read(): Promise<Snapshot>
}

/** A completed key whose value is not stored has its state alone. Rejects if the store fails. */
export async function progressOf({ payloads }: Engine, record: KeyRecord): Promise<Progress> {
  const { state, cancel } = record
  if (state === 'cancelled') return { state, reason: cancel?.reason ?? '' }
  if (state !== 'completed' && state !== 'waiting') return { state }
  const wait = openWait(record)
  const stored = state === 'completed' ? record.payload : wait?.kind === 'signal' ? wait.value : undefined
  const plain = stored && (await payloads.locate(record, stored, wait?.name ?? WHOLE).load())
  if (state === 'completed') return { state, value: plain && decodeValue(plain) }
  return plain ? { state, meanwhile: decodeValue(plain) } : { state }
}

export async function getProgress(engine: Engine, target: Target): Promise<Progress | undefined> {
  return withStore(target, 'The store is unavailable: try again later', async () => {
    const record = current(await readAnswering(engine, target))
    if (!record || (record.state === 'released' && record.fingerprint === UNREQUESTED)) return undefined
    checkOwner(engine, record, target.name)
    // A route that never handed its key over has a response there, and no value.
    if (record.request !== undefined && !record.definition && record.state === 'completed')
      throw new OnceError('different-request', record.key)
    return progressOf(engine, record)
  })
}

/** It gives the key's record too, so that its operation can be woken. */
export async function sendSignal(
  engine: Engine,
  target: Target,
  signal: { readonly name: string; readonly value: unknown; readonly id: unknown },
): Promise<{ readonly receipt: 'delivered' | 'duplicate' | 'late'; readonly record: KeyRecord | undefined }> {
  const { records, payloads, events } = engine.tools
  const { blank } = target
  const name = checkName("A signal's name", signal.name)
  const plain = payloadOf(signal.value)
  const hash = fingerprintOf(canonicalValue(decodeValue(plain), engine.limits.jsonDepth))
  if (signal.id !== undefined && typeof signal.id !== 'string') throw new TypeError("A signal's id is not a string")
  const { id } = signal
  let receipt = 'delivered' as Receipt

  const { record } = await withStore(target, 'The store is unavailable: send the signal again later', async () => {
    const seen = await readAnswering(engine, target)
    const found = current(seen) ?? unclaimed(blank, seen.now)
    checkOwner(engine, found, target.name)
    const { payload: value, saveChunks } = payloads.seal(found, signalSlot(name), plain)
    await saveChunks?.()
    return records.update(seen, (latest) => {
      const record = current(latest) ?? unclaimed({ ...blank, tenant: found.tenant, key: found.key }, latest.now)
      checkOwner(engine, record, target.name)
      const run = id === undefined ? { operationId: '' } : runOf(record, id)
      const received = receiveSignal(record, { name, hash, ...run, queue: blank.terms.queue, value }, latest.now)
      receipt = received.receipt
      if (receipt === 'delivered' && !hasRoomFor(record, plain))
        throw new Misuse(`The signal "${name}" is too large. ${TOO_LARGE}`)
      return received.next
    })
  })
  if (receipt === 'too-many')
    throw new RangeError(`This key has ${MOST_SIGNALS} signals that no wait has taken, and takes no more`)
  const { tenant, key, operationId } = record ?? blank
  events.emit({ type: 'signal', tenant, key, operationId, route: target.name, name, receipt })
  if (receipt !== 'conflicting') return { receipt, record }
  throw new OnceError('different-request', key, {
    message: `The signal "${name}" was delivered before, with another value`,
  })
}

export function cancelKey(engine: Engine, target: Target, cancel: Cancel): Promise<KeyRecord | undefined> {
  async function cancelAt(known: Snapshot): Promise<KeyRecord | undefined> {
    const { record, written } = await engine.tools.records.update(known, (seen) => {
      const record = current(seen) ?? unclaimed(target.blank, seen.now)
      checkOwner(engine, record, cancel.undoes ? target.name : undefined)
      const objection = objectionToCancel(record, cancel.undoes)
      if (!objection) return callOff(record, cancel, seen.now)
      const message = cancelAdvice(record, objection, 'undo: false')
      throw new OnceError(objection === 'running' ? objection : 'not-cancellable', record.key, { message })
    })
    if (record) await afterCancel(engine.tools, record, written)
    return record
  }
  return withStore(target, 'The store is unavailable: cancel again later', async () => {
    const own = await target.read()
    const original = await originalOf(engine, own)
    const cancelled = await cancelAt(original ?? own)
    // The value will be free again, and a retry of this key must not take it.
    if (original) await cancelAt(own)
    return cancelled
  })
}

async function readAnswering(engine: Engine, target: Target): Promise<Snapshot> {
  const own = await target.read()
  return (await originalOf(engine, own)) ?? own
}

/** A key that was answered by the holder of its `unique` value stands for that key, which its caller may not know. */
async function originalOf(engine: Engine, own: Snapshot): Promise<Snapshot | undefined> {
  const record = current(own)
  if (record?.state !== 'released' || record.definition) return undefined
  const answering = await engine.answering(record)
  return answering === record ? undefined : engine.tools.records.read(answering)
}

class Misuse extends TypeError {}

/** The run that an id belongs to. An id that the record does not know is of a run that it no longer remembers. */
function runOf(record: KeyRecord, id: string): Pick<Sent, 'operationId' | 'echo'> {
  const wanted = plainId(id)
  const used = idsOf(record).find(
    (one) => plainId(one.id) === wanted || (one.reference && plainId(one.reference) === wanted),
  )
  if (used?.step !== undefined) {
    const { step, state, operationId } = used
    const isGivenUp =
      operationId === record.operationId && record.effects.some((one) => one.name === step && awaitsNewId(one))
    return { operationId: state === 'replaced' || isGivenUp ? used.id : operationId, echo: { step, id: used.id } }
  }
  if (used || /^[\da-f]{32}$/.test(wanted)) return { operationId: used?.operationId ?? wanted }
  throw new Misuse("A signal's id must be the operation's id or a step's id, as the provider got it")
}

function payloadOf(value: unknown): Uint8Array {
  let plain: Uint8Array
  try {
    plain = encodeValue(value)
  } catch (error) {
    throw new TypeError(`A signal's value cannot be stored. ${unstorable(error)}`)
  }
  if (decodeValue(plain) !== undefined) return plain
  throw new TypeError('A signal needs a value, such as true, because undefined is what its wait gives after a timeout')
}

function checkOwner({ service }: Engine, record: KeyRecord, name: string | undefined): void {
  if (!service.owns(record))
    throw new OnceError('other-service', record.key, { message: otherServiceAdvice(record, service.name) })
  if (name === undefined || record.state === 'released' || !record.definition || record.definition.name === name) return
  throw new OnceError('different-request', record.key, {
    message: `This key is one of "${record.definition.name}", not of "${name}"`,
  })
}

async function withStore<Result>(
  { blank: { key } }: Target,
  message: string,
  calls: () => Promise<Result>,
): Promise<Result> {
  try {
    return await calls()
  } catch (cause) {
    if (cause instanceof OnceError || cause instanceof Misuse) throw cause
    throw cause instanceof UnreadableRecordError
      ? new OnceError('unreadable', key, { cause })
      : new OnceError('unavailable', key, { message, cause })
  }
}
