/**
 * What an operator can do to one key, and the dialog for each change. A read-only token gets the advice, and no
 * buttons.
 */

import type { KeyDetail, KeyJson } from '../../present.js'
import { type ApiError, type KeyName, mayChange, post } from '../kit/api.js'
import { Dialog } from '../kit/dialog.js'
import { button, type Child, card, checkField, h } from '../kit/dom.js'
import { type Form, responseForm, signatureForm, valueForm } from '../kit/forms.js'
import { refreshNow } from '../kit/live.js'
import { announce } from '../kit/notices.js'
import { chipsOf, HOW_TO_FIND_OBSERVED, linkTo, timeOf } from '../kit/words.js'
import { changesSince } from './history.js'

export function settleCard(key: KeyJson): HTMLElement | undefined {
  const eitherWay = [
    button('It was executed…', 'primary', () => askExecuted(key)),
    button('It was not executed…', '', () => askNotExecuted(key)),
  ]
  const step = key.steps.find(({ state }) => state === 'in-doubt')
  if (step && key.hadEffect) {
    const advice = ['This step had its effect, but its value was not stored. Give one that the code can go on with.']
    const supply = button('Supply the value…', 'primary', () => askExecuted(key))
    return offer(`Supply the value of “${step.name}”`, [...advice, idOf(step.id)], [supply])
  }
  if (step) {
    const advice = [
      'Ask the provider about this step’s id, not the operation’s, then record what it says.',
      idOf(step.id),
    ]
    return offer(`Settle the step “${step.name}”`, advice, eitherWay)
  }
  if (key.verdictOn === 'result') {
    const advice = ['The work was executed, but its result was not stored. Give one that retries can get.']
    return offer('Supply the result', advice, [button('Supply the result…', 'primary', () => askExecuted(key))])
  }
  if (key.verdictOn !== 'key') return undefined
  if (key.cause === 'keeps-failing') {
    return offer(
      'Resume this operation',
      ['Mend what makes it fail, then let it try again. If you have finished its work some other way, complete it.'],
      [button('Try again…', 'primary', () => askTryAgain(key)), button('Complete it…', '', () => askExecuted(key))],
    )
  }
  return offer('Settle this key', whatToAsk(key), eitherWay)
}

function whatToAsk({ observed, steps, operationId }: KeyJson): Child[] {
  if (observed) {
    return [`It ran in observe mode, so the provider may never have got its operation id. ${HOW_TO_FIND_OBSERVED}`]
  }
  if (steps.length > 0) return ['Ask the provider about each step’s id, then record what it says.']
  return ['Ask the provider about the operation id, then record what it says.', idOf(operationId)]
}

/** The rare changes. */
export function repairButtons(key: KeyDetail): HTMLElement | undefined {
  if (!mayChange()) return undefined
  return h(
    'div',
    { className: 'row' },
    key.contradicted && key.state !== 'running' && button('Mark as handled…', '', () => askMarkHandled(key)),
    mayBeForcedFree(key) && button('Force free…', '', () => askForceFree(key)),
    key.state === 'released' && button('Mark as taken…', '', () => askMarkTaken(key)),
    mayBeErased(key) && button('Erase the response and labels…', '', () => askErase(key)),
  )
}

function offer(title: string, advice: Child[], buttons: HTMLElement[]): HTMLElement {
  const actions = mayChange()
    ? h('div', { className: 'row', id: 'verdicts' }, ...buttons)
    : h('small', {}, 'Your token is read-only, so somebody else must record it.')
  return card(title, h('p', { className: 'prose' }, ...advice), actions)
}

function idOf(id: string): HTMLElement {
  return h('code', { className: 'id' }, id)
}

function askExecuted(key: KeyJson): void {
  const isStep = key.verdictOn === 'step'
  const leftOut = isResumed(key) ? ' Steps that have not run never will.' : ''
  const consequence = isStep
    ? `The step is finished with the value below, and will not run again. ${howItGoesOn(key)}`
    : `The key is completed. Every retry will get the answer below, and the work will not run again.${leftOut}`
  ask(key, {
    title: `Settle ${subjectOf(key)}as executed`,
    consequence: `${consequence} This cannot be undone.`,
    form: isStep || key.kind === 'once' ? valueForm(isStep ? 'step' : 'work') : responseForm(),
    confirm: 'Settle as executed',
    isDangerous: false,
    ...verdictOn(key, 'executed'),
  })
}

function askNotExecuted(key: KeyJson): void {
  const force = h('input', { type: 'checkbox' })
  const forcing = checkField(force, 'Force it. I am sure that this attempt did not pay and never can.')
  forcing.hidden = true
  ask(key, {
    title: `Settle ${subjectOf(key)}as not executed`,
    ...freeingOf(key),
    form: { fields: [forcing], read: () => ({ force: force.checked }) },
    isDangerous: true,
    ...verdictOn(key, 'not-executed'),
    // The store's clock decides whether it is too early, so forcing is offered only once it has said so.
    explain({ code, message, key: latest = key }) {
      const isAsSeen =
        code === 'too-early' || (code === 'contradicted' && key.history.some(({ type }) => type === 'contradiction'))
      if (!isAsSeen) return undefined
      forcing.hidden = false
      force.focus()
      if (code !== 'too-early' || !latest.graceEndsAt) return message
      const advice = 'Wait, or force it if the provider can no longer act on it. Otherwise it may be paid twice.'
      return `Too early. The request may still be under way until ${timeOf(latest.graceEndsAt)}. ${advice}`
    },
  })
}

function askTryAgain(key: KeyJson): void {
  ask(key, {
    title: 'Try again',
    consequence: `Finished steps will not run again. ${howItGoesOn(key)} Its history will say “not executed”.`,
    confirm: 'Try again',
    isDangerous: false,
    ...verdictOn(key, 'not-executed'),
    done: 'will be tried again.',
  })
}

function verdictOn(
  key: KeyJson,
  outcome: 'executed' | 'not-executed',
): { path: string; request: object; done: string } {
  const { attemptId, stepInDoubt: step } = key
  const done = `${step === null ? 'is' : `has its step “${step}”`} settled as ${outcome.replace('-', ' ')}.`
  return { path: 'resolve', request: { attemptId, step, outcome }, done }
}

/** What "not executed" does to this key. */
function freeingOf(key: KeyJson): { consequence: string; confirm: string } {
  const risk = 'If the first attempt did move money, it may be paid twice.'
  if (key.verdictOn === 'step') {
    const consequence = `The step will run again, with the same id. ${howItGoesOn(key)} ${risk}`
    return { consequence, confirm: 'Free the step' }
  }
  if (isResumed(key)) {
    return { consequence: `Finished steps will not run again. ${howItGoesOn(key)} ${risk}`, confirm: 'Let it resume' }
  }
  const consequence = `The key is freed. The next retry will run the work again, with the same operation id. ${risk}`
  return { consequence, confirm: 'Free the key' }
}

function isResumed({ steps, resumedBy }: KeyJson): boolean {
  return steps.length > 0 || resumedBy === 'background'
}

function subjectOf({ stepInDoubt }: KeyJson): string {
  return stepInDoubt === null ? '' : `the step “${stepInDoubt}” `
}

function howItGoesOn({ resumedBy }: KeyJson): string {
  return resumedBy === 'background'
    ? 'The key is paused, and its operation goes on in the background.'
    : 'The key is paused, and goes on when its caller retries.'
}

function mayBeErased({ state, stored, labels, request }: KeyJson): boolean {
  return state !== 'running' && (stored !== 'nothing' || Object.keys(labels).length > 0 || request !== null)
}

function mayBeForcedFree({ state, response, hadEffect }: KeyDetail): boolean {
  const status = response && 'status' in response ? response.status : 0
  return state === 'completed' && status >= 400 && status < 500 && !hadEffect
}

// Each of the rare changes names the revision that was seen, so that a stale page changes nothing.

function askErase(key: KeyJson): void {
  const taken = key.state === 'completed' ? ', so a retry still runs nothing' : ''
  const needed =
    key.resumedBy === 'background' ? 'input and its steps’ values' : key.steps.length > 0 && 'steps’ values'
  const kept = needed ? ` Its ${needed} stay until it completes, because it needs them to resume.` : ''
  ask(key, {
    title: 'Erase the response and labels',
    consequence: `They are removed for good, with the request’s path. The key stays ${key.state}${taken}.${kept}`,
    confirm: 'Erase',
    isDangerous: true,
    done: 'has had its response and labels erased.',
    path: 'erase',
    request: { revision: key.revision },
  })
}

function askForceFree(key: KeyJson): void {
  ask(key, {
    title: 'Force this key free',
    consequence:
      'This is for a 4xx that your service never gave, such as an ingress’s 404. The stored response is dropped, ' +
      'and the next retry runs the work. If the first attempt did move money, it may be paid twice.',
    confirm: 'Free the key',
    isDangerous: true,
    done: 'is free. Its next retry runs the work.',
    path: 'free',
    request: { revision: key.revision },
  })
}

export function askMarkTaken(key: KeyJson | KeyName): void {
  ask(key, {
    title: 'Mark this key as taken',
    consequence:
      'This is for a key that was paid, and that a restore has forgotten. It is completed with no response, so its ' +
      'retries get 409 for 90 days, and nothing runs. This cannot be undone.',
    confirm: 'Mark as taken',
    isDangerous: true,
    done: 'is marked as taken.',
    path: 'mark-taken',
    request: {},
  })
}

function askMarkHandled(key: KeyJson): void {
  ask(key, {
    title: 'Mark this contradiction as handled',
    consequence:
      'Do this once you have asked the provider, and put right any double or missing payment. The key leaves the ' +
      `list of contradicted keys. It stays ${key.state}, and its history keeps the contradiction.`,
    confirm: 'Mark as handled',
    isDangerous: false,
    done: 'is marked as handled.',
    path: 'mark-handled',
    request: { revision: key.revision },
  })
}

interface Question {
  readonly title: string
  /** What will follow, in plain words. */
  readonly consequence: string
  readonly confirm: string
  readonly isDangerous: boolean
  /** Follows the key's name, in the notice. */
  readonly done: string
  /** The API's path, and what it is sent besides the key's name, the signature and the form. */
  readonly path: string
  readonly request: object
  readonly form?: Form
  /** The words for a refusal that the operator can overcome in this dialog. */
  explain?(error: ApiError): string | undefined
}

/** The dialog names its key, and its outcome is shown even if it has been closed. */
function ask(key: KeyJson | KeyName, question: Question): void {
  const seen = 'history' in key ? key : undefined
  const subject = h('p', {}, h('code', {}, key.key), h('small', {}, key.tenant))
  const dialog = new Dialog(question.title, subject)
  const signature = signatureForm(dialog.closing.signal)

  function failure(error: ApiError): string {
    if (error.leavesDoubt) return `It is not known whether this was saved: look at the key’s history. ${error.message}`
    const advice = question.explain?.(error)
    if (advice) return advice
    const changes = seen && error.key && changesSince(seen, error.key)
    if (changes || error.code === 'changed') dialog.offerNothing()
    if (!changes) return `Not saved. ${error.message}`
    return `Not saved, because this key has changed since you looked. ${changes} Look at it again.`
  }

  dialog.onConfirm = async () => {
    const name = { tenant: key.tenant, key: key.key }
    const request = { ...name, ...question.request, ...signature.read(), ...question.form?.read() }
    try {
      await dialog.saving(() => post(question.path, request))
      announce(dialog.isOpen ? 'brief' : 'lasting', linkTo(key), ` ${question.done}`)
      dialog.close()
    } catch (error) {
      const text = failure(error as ApiError)
      if (dialog.isOpen) dialog.showProblem(text)
      else announce('bad', linkTo(key), ` ${text}`)
    }
    refreshNow()
  }
  dialog.offer(question.confirm, question.isDangerous)
  dialog.show(
    seen && Object.keys(seen.labels).length > 0 && chipsOf(seen.labels),
    h('p', { className: question.isDangerous ? 'callout' : 'callout plain' }, question.consequence),
    ...signature.fields,
    ...(question.form?.fields ?? []),
  )
}
