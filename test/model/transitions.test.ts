/** The model alone: random sequences of everything that can happen to one key, with no engine and no store. */
import fc from 'fast-check'
import { describe, expect, test } from 'vitest'
import { decodeRecord, encodeRecord } from '../../src/engine/storage/codec.js'
import { callOff, nextUndo, objectionToCancel, pointOfNoReturn } from '../../src/model/cancels.js'
import { claim, current, join, mayJoin, obstacleTo, unclaimed } from '../../src/model/claims.js'
import { recordResult, wholeWork } from '../../src/model/effects.js'
import { finish } from '../../src/model/endings.js'
import { brokenInvariant } from '../../src/model/invariants.js'
import { erase, forceFree, markTaken } from '../../src/model/overrides.js'
import { isMarkedTaken, isRunBy, isUnsettled, stepInDoubt, stepsOf } from '../../src/model/record.js'
import { nextMove, startStep, stepPassedOver } from '../../src/model/steps.js'
import { objectionTo, settle } from '../../src/model/verdicts.js'
import { passWait, receiveSignal, startWait } from '../../src/model/waits.js'

const seeded = { seed: 20_270_101, numRuns: Number(process.env.FUZZ_RUNS ?? 1500) }
const uuid = (number) => `${String(number).padStart(8, '0')}-0000-4000-8000-000000000000`
const SIGNED = { by: 'ana', reason: 'asked' }
const TIMING = { leaseMs: 30, timeoutMs: 100, graceMs: 100, retentionMs: 1e9 }
const planOf = (way, repeatableMs = 0) => ({
  terms: {
    kind: 'once',
    route: 'r',
    resumable: way === 'steps' || way === 'defined',
    observed: way === 'observed',
    ...TIMING,
    secretId: '',
    queue: '',
  },
  definition: way === 'defined' ? { name: 'd', version: 1, isHandedOver: false } : undefined,
  effect: way === 'steps' || way === 'defined' ? undefined : wholeWork(way === 'transaction', repeatableMs),
})

/** One key, and every owner that it has had. Each method is one write, if the model allows it. */
class Key {
  record
  now = 1000
  owners = []
  receipts = []

  constructor(plan) {
    this.plan = plan
  }

  get seen() {
    return current({ record: this.record, now: this.now })
  }

  write(next) {
    if (next) this.record = { ...next, writtenAt: this.now }
    return next !== undefined
  }

  claim(fingerprint = 'a'.repeat(40)) {
    const { seen, plan, now } = this
    const sameRequest = seen?.fingerprint === fingerprint
    const obstacle = seen && obstacleTo(seen, plan, { fingerprint, sameRequest, sameService: true }, now)
    if (obstacle && !(plan.terms.observed && obstacle === seen.state && mayJoin(seen, () => false))) return undefined
    const number = this.owners.length
    const request = { tenant: 't', key: 'k', service: 's', fingerprint, rules: undefined, labels: {}, ...plan }
    const ids = { attemptId: `a${number}`, operationId: uuid(number) }
    this.write(obstacle ? join(seen, plan.terms, ids.attemptId, now) : claim(seen, request, sameRequest, ids, now))
    if (plan.definition) this.write({ ...this.record, input: Buffer.from('\x02"input"') })
    this.owners.push({
      attemptId: `a${number}`,
      operationId: this.record.operationId,
      resumable: plan.terms.resumable,
      position: 0,
    })
    return this.owners.at(-1)
  }

  finish(owner, ending) {
    return this.write(finish(this.seen, owner, ending, this.now))
  }

  /** A signal or a cancel may come before any request. */
  get seenOrBlank() {
    return this.seen ?? unclaimed({ tenant: 't', key: 'k', operationId: uuid(98), terms: this.plan.terms }, this.now)
  }

  signal(hash) {
    const record = this.seenOrBlank
    const sent = { name: 's1', hash, operationId: '', queue: '', value: Buffer.from('\x02true') }
    const { receipt, next } = receiveSignal(record, sent, this.now)
    this.receipts.push({ hash, receipt })
    return this.write(next)
  }

  cancel(undoes) {
    const record = this.seenOrBlank
    return this.write(objectionToCancel(record, undoes) ? undefined : callOff(record, { ...SIGNED, undoes }, this.now))
  }

  verdict(outcome, force = false) {
    const { seen, now } = this
    const about = { attemptId: seen.doubt?.attemptId ?? '', step: stepInDoubt(seen)?.name, askedAt: now }
    return { outcome, payload: Buffer.from('\x02"verdict"'), ...about, by: 'ana', reason: 'asked', force }
  }

  settle(outcome, force?) {
    return this.write(settle(this.seen, this.verdict(outcome, force), this.now))
  }
}

const outcome = fc.constantFrom('executed', 'not-executed', 'unknown')
const owner = fc.nat(3)
const event = fc.oneof(
  {
    weight: 3,
    arbitrary: fc.record({
      type: fc.constant('claim'),
      fingerprint: fc.constantFrom(...['a', 'a', 'a', 'b'].map((digit) => digit.repeat(40))),
    }),
  },
  { weight: 2, arbitrary: fc.record({ type: fc.constant('wait'), ms: fc.constantFrom(1, 31, 201) }) },
  { weight: 2, arbitrary: fc.record({ type: fc.constant('end'), owner, outcome }) },
  { weight: 4, arbitrary: fc.record({ type: fc.constant('step'), owner, outcome }) },
  fc.record({ type: fc.constant('timeout'), owner }),
  fc.record({
    type: fc.constant('verdict'),
    outcome: fc.constantFrom('executed', 'not-executed'),
    force: fc.boolean(),
  }),
  fc.record({ type: fc.constant('erase') }),
  fc.record({ type: fc.constantFrom('free', 'free', 'mark'), status: fc.constantFrom(201, 404, 404) }),
)
const history = fc.tuple(
  fc.constantFrom(planOf('whole'), planOf('whole', 150), planOf('steps'), planOf('observed')),
  fc.array(event, { minLength: 5, maxLength: 40, size: 'max' }),
)
/** Most of its events move its latest run on, or it would seldom come to its wait, its undos or its last step. */
const operationHistory = fc.tuple(
  fc.constant(planOf('defined')),
  fc.array(
    fc.oneof(
      { weight: 8, arbitrary: event },
      { weight: 3, arbitrary: fc.constant({ type: 'claim' }) },
      { weight: 14, arbitrary: fc.constant({ type: 'step', owner: 0, outcome: 'executed' }) },
      { weight: 2, arbitrary: fc.record({ type: fc.constant('signal'), hash: fc.constantFrom('paid', 'failed') }) },
      fc.record({ type: fc.constant('cancel'), undoes: fc.constantFrom(true, true, true, false) }),
    ),
    { minLength: 5, maxLength: 40, size: 'max' },
  ),
)
const anyHistory = fc.oneof({ weight: 3, arbitrary: history }, operationHistory)

/** A defined operation has a step with an undo, a wait, another such step, and then points of no return. */
function termsAt(key, position) {
  const [kind, reversal] = (key.plan.definition &&
    [
      ['step', 'undo'],
      ['signal', 'unneeded'],
      ['step', 'undo'],
    ][position]) || ['step', 'none']
  const repeatableMs = kind === 'step' && position === (key.plan.definition ? 2 : 1) ? 150 : 0
  return { name: `s${position}`, kind, reversal, transactional: false, repeatableMs, hasReconciler: false }
}

/** Starts the owner's next step, or reports the one that it has started. */
function takeStep(key, owner, outcome) {
  if (owner.running) {
    const name = owner.running
    const payload = outcome === 'unknown' ? undefined : Buffer.from(`\x02"${owner.attemptId}"`)
    const result = { outcome, payload, reason: { cause: 'throw' } }
    Object.assign(owner, { running: undefined, position: owner.position + 1, isHalted: outcome !== 'executed' })
    return () => key.write(recordResult(key.seen, owner, name, result, key.now))
  }
  if (owner.isHalted || !isRunBy(key.seen, owner.attemptId)) return undefined
  const { seen, now } = key
  const undo = seen.cancel && !stepPassedOver(seen, owner.position) ? nextUndo(seen) : undefined
  if (undo) owner.position = undo.position
  const terms = undo
    ? { ...termsAt(key, 0), name: `undo ${undo.step.name}`, kind: 'undo', reversal: 'unneeded' }
    : termsAt(key, owner.position)
  const { move } = nextMove(seen, owner.position, terms, now)
  if (move === 'recall') owner.position++
  else if (move === 'wait') key.write(passWait(seen, now))
  else if (move === 'start' && terms.kind === 'signal')
    key.write(startWait(seen, owner.position, terms, { wakesAt: (at) => at + 25, meanwhile: undefined }, now))
  else if (move === 'start' && key.write(startStep(seen, owner.position, terms, owner.attemptId, now)))
    owner.running = terms.name
  return undefined
}

/** Returns what makes an owner's write again, as a retry after a lost acknowledgement does. */
function apply(key, event) {
  const owner = key.owners.at(-1 - event.owner)
  if (event.type === 'wait') key.now += event.ms
  else if (event.type === 'claim') key.claim(event.fingerprint)
  else if (event.type === 'signal') return () => key.signal(event.hash)
  else if (event.type === 'cancel') return () => key.cancel(event.undoes)
  else if (event.type === 'mark')
    key.write(
      markTaken(key.seen, { tenant: 't', key: 'k', operationId: uuid(99), retentionMs: 1e9, ...SIGNED }, key.now),
    )
  else if (!key.record) return undefined
  else if (event.type === 'free')
    key.write(
      forceFree(
        key.seen,
        { status: key.seen.payload && event.status, attemptId: 'freed', secretId: '', ...SIGNED },
        key.now,
      ),
    )
  else if (event.type === 'verdict') key.settle(event.outcome, event.force)
  else if (event.type === 'erase')
    key.write(key.seen.state === 'running' ? undefined : erase(key.seen, SIGNED, key.now))
  else if (!owner || owner.hasEnded) return undefined
  else if (event.type === 'step') return owner.resumable ? takeStep(key, owner, event.outcome) : undefined
  else if (event.type === 'timeout') key.finish(owner, { outcome: 'unknown', reason: { cause: 'timeout' } })
  else {
    owner.hasEnded = true
    const ending = {
      outcome: event.outcome,
      reason: { cause: 'throw' },
      payload: Buffer.from(`\x02"${owner.attemptId}"`),
    }
    return () => key.finish(owner, ending)
  }
  return undefined
}

/** `check` sees the record before and after each event. */
function forAllHistories(check, histories = anyHistory) {
  const property = fc.property(histories, ([plan, events]) => {
    const key = new Key(plan)
    for (const event of events) {
      const before = key.seen
      const write = apply(key, event)
      write?.()
      if (key.record) check({ before, after: key.seen, event, key, write })
    }
  })
  fc.assert(property, seeded)
}

describe('whatever happens to a key', () => {
  test('its record keeps every invariant', () => {
    forAllHistories(({ after }) => void expect(brokenInvariant(after)).toBeUndefined())
  })

  test('its record reads back as it was written', () => {
    const plain = (record) =>
      JSON.stringify(record, (_name, value) =>
        value?.constructor === Object
          ? Object.entries(value)
              .filter(([, member]) => member !== undefined)
              .sort()
          : value,
      )
    forAllHistories(({ before, after }) => {
      if (after === before) return
      expect(plain(decodeRecord({ ...after, body: encodeRecord(after) }))).toBe(plain(after))
    })
  })

  test("an owner's word, a signal or a cancel changes nothing when it is written a second time", () => {
    forAllHistories(({ write }) => void expect(write?.() ?? false).toBe(false))
  })

  test('a completed key stays completed unless a 4xx is force freed, with the same payload until it is erased', () => {
    forAllHistories(({ before, after, event }) => {
      if (before?.state !== 'completed' || (event.type === 'free' && event.status === 404)) return
      expect(after.state).toBe('completed')
      if (before.payload && event.type !== 'erase') expect(after.payload).toBe(before.payload)
    })
  })

  test('once a late result has told of a payment, it is not force freed', () => {
    forAllHistories(({ before, after, event }) => {
      const isPaid = before?.history.at(-1)?.type === 'contradiction' && before.history.at(-1).outcome === 'executed'
      if (isPaid && event.type === 'free') expect(after.state).toBe(before.state)
    })
  })

  test('once it is marked as taken, nothing claims or frees it', () => {
    forAllHistories(({ before, after }) => {
      if (before && isMarkedTaken(before))
        expect(after).toMatchObject({ state: 'completed', fingerprint: before.fingerprint })
    })
  })

  test('it is freed only by a word of no effect, unless it has steps and none has run', () => {
    forAllHistories(({ before, after, event }) => {
      if (!before || before.state === 'released' || after.state !== 'released' || event.type === 'free') return
      const hadRun = !before.attempt.terms.resumable || before.effects.some(({ state }) => state !== 'no-effect')
      if (hadRun) expect(event.outcome).toBe('not-executed')
    })
  })

  test('once work has reported its effect, only force frees the key', () => {
    forAllHistories(({ after, event, key, write }) => {
      if (write && event.type === 'end' && event.outcome === 'executed' && !key.plan.terms.resumable) key.isPaid = true
      // To force free is to say that the answer which was reported was a stray one.
      if (event.force || event.type === 'free') key.isPaid = false
      if (key.isPaid) expect(after.state).not.toBe('released')
    })
  })

  test('a finished step keeps its value until the key ends', () => {
    forAllHistories(({ before, after }) => {
      if (!before || after.state === 'completed' || after.state === 'cancelled') return
      const done = before.effects.filter(({ state }) => state === 'done')
      expect(after.effects).toEqual(expect.arrayContaining(done))
    })
  })

  test('it does not complete while a step is running or in doubt', () => {
    forAllHistories(({ before, after }) => {
      if (!before || after.state !== 'completed') return
      expect(stepsOf(before).filter(({ state }) => state === 'running' || state === 'in-doubt')).toEqual([])
    })
  })

  test('a request keeps its operation id', () => {
    forAllHistories(({ after, key }) => {
      key.ids ??= {}
      key.ids[after.fingerprint] ??= after.operationId
      expect(after.operationId).toBe(key.ids[after.fingerprint])
    })
  })

  test('its history decides nothing', () => {
    const property = fc.property(anyHistory, ([plan, events]) => {
      const [whole, blank] = [new Key(plan), new Key(plan)]
      for (const event of events) {
        for (const key of [whole, blank]) apply(key, event)?.()
        blank.record &&= { ...blank.record, history: [] }
        const facts = ({ seen }) => seen && { ...seen, history: [] }
        expect(facts(blank)).toEqual(facts(whole))
      }
    })
    fc.assert(property, seeded)
  })
})

describe('whatever happens to a defined operation', () => {
  const forAllOperations = (check) => forAllHistories(check, operationHistory)
  const isDone = ({ state }) => state === 'done'

  test('a stored cancel is never lost, and only an undo or a repeat starts after it', () => {
    forAllOperations(({ before, after }) => {
      if (!before?.cancel) return
      expect(after.cancel).toBeDefined()
      if (before.state === 'cancelled') expect(after.state).toBe('cancelled')
      const running = after.effects.find(({ kind, state }) => kind === 'step' && state === 'running')
      if (running) expect(before.effects.filter(isUnsettled).map(({ name }) => name)).toEqual([running.name])
    })
  })

  test('it is undone in reverse order, and not past a doubt or a point of no return', () => {
    forAllOperations(({ after }) => {
      const steps = after.effects.filter(({ kind }) => kind === 'step')
      const undos = after.effects.filter(({ kind }) => kind === 'undo').map(({ name }) => name)
      if (undos.length === 0) return
      expect([steps.find(isUnsettled), pointOfNoReturn(after)]).toEqual([undefined, undefined])
      const wanted = steps.filter(isDone).map(({ name }) => `undo ${name}`)
      expect(undos).toEqual(wanted.reverse().slice(0, undos.length))
    })
  })

  test('unless it is closed by hand, it is cancelled only once every step is undone', () => {
    forAllOperations(({ after }) => {
      if (after.state !== 'cancelled' || !after.cancel.undoes) return
      const standing = (kind) => after.trail.filter((trace) => trace.kind === kind && trace.state !== 'no-effect')
      expect(standing('undo').filter(isDone).length).toBe(standing('step').length)
    })
  })

  test('a delivered signal is kept, taken or a contradiction, and no other is taken', () => {
    forAllOperations(({ after, key }) => {
      for (const { hash, receipt } of key.receipts) {
        const fates = after.signals.filter((signal) => signal.hash === hash).map(({ fate }) => fate)
        const isDelivered = receipt === 'delivered' || receipt === 'duplicate'
        expect(fates).toEqual([isDelivered ? expect.stringMatching(/kept|taken|missed/) : receipt])
      }
      const unused = after.signals.filter(({ fate }) => fate !== 'kept' && fate !== 'taken')
      expect(after.history.filter(({ problem }) => problem).length).toBe(unused.length)
      const hasPassed = after.effects.some((effect) => effect.kind === 'signal' && isDone(effect))
      if (hasPassed || after.state === 'completed' || after.state === 'cancelled')
        expect(after.signals.filter(({ fate }) => fate === 'kept')).toEqual([])
    })
  })
})

test.each([
  ['whole', 'unknown'],
  ['transaction', 'released'],
  ['steps', 'released'],
])('the lease of %s work lapses into %s, and not a moment sooner', (mode, state) => {
  const key = new Key(planOf(mode))
  key.claim()
  const stateAt = (elapsed) => current({ record: key.record, now: key.now + elapsed }).state
  expect({ before: stateAt(29), after: stateAt(30) }).toEqual({ before: 'running', after: state })
})

test.each(['commit may land', 'owner may come back'])('a lapse does not close a cancelled key, whose %s', (why) => {
  const key = new Key(planOf('defined'))
  const { attemptId } = key.claim()
  if (why === 'commit may land')
    key.write(startStep(key.seen, 0, { ...termsAt(key, 0), transactional: true }, attemptId, key.now))
  key.cancel(true)
  key.now += 1000
  expect(key.seen).toMatchObject({ state: 'paused', cancel: { undoes: true } })
  expect(brokenInvariant(key.seen)).toBeUndefined()

  key.finish(key.claim(), { outcome: 'not-executed', reason: { cause: 'queued' } })
  expect(key.seen.state).toBe('cancelled')
})

test('"not executed" counts from the end of the grace period, by when it was asked', () => {
  const key = new Key(planOf('whole'))
  key.claim()
  key.now += 1000
  const askedAfter = (elapsed) => objectionTo(key.seen, { ...key.verdict('not-executed'), askedAt: 1000 + elapsed })
  expect({ early: askedAfter(199), inTime: askedAfter(200) }).toEqual({ early: 'too-early', inTime: undefined })
})

test('a duplicate that is still running has its own grace period, though a later one had no effect', () => {
  const key = new Key(planOf('observed'))
  key.claim()
  key.now += 1000
  key.claim()
  key.finish(key.claim(), { outcome: 'not-executed' })
  expect(objectionTo(key.seen, key.verdict('not-executed'))).toBe('too-early')
})

test('a verdict is refused if a duplicate has been rejected since its question was put', () => {
  const key = new Key(planOf('observed'))
  key.claim()
  key.now += 1000
  const verdict = key.verdict('not-executed')
  key.finish(key.claim(), { outcome: 'executed', isRejection: true, payload: Buffer.from('\x02"declined"') })
  const objections = [verdict, key.verdict('not-executed')].map((one) => objectionTo(key.seen, one))
  expect(objections).toEqual(['another-attempt', undefined])
})

test('an operation that has started over gets a new id, though a late result held its key until a verdict', () => {
  const key = new Key(planOf('steps'))
  const frozen = key.claim()
  takeStep(key, frozen)
  key.now += 1000
  key.settle('not-executed')
  const second = key.claim()
  takeStep(key, second)
  takeStep(key, second, 'executed')()
  key.finish(second, { outcome: 'not-executed', startsOver: true })
  takeStep(key, frozen, 'executed')()
  expect(key.seen.state).toBe('unknown')

  key.settle('not-executed', true)
  expect(key.claim().operationId).not.toBe(frozen.operationId)
})

test('a record that breaks an invariant is neither written nor believed', () => {
  const key = new Key(planOf('whole'))
  key.claim()
  expect(() => encodeRecord({ ...key.record, state: 'unknown' })).toThrow(/an unknown key has a doubt/)
  expect(() => decodeRecord({ ...key.record, expiresAt: 0, body: encodeRecord(key.record) })).toThrow(
    /expire before its claim/,
  )
})
