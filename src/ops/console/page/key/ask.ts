/** The dialog for a change to one key. */

import type { KeyJson } from '../../present.js'
import { type ApiError, type KeyName, post } from '../kit/api.js'
import { Dialog } from '../kit/dialog.js'
import { h, setText } from '../kit/dom.js'
import { type Form, signatureForm } from '../kit/forms.js'
import { refreshNow } from '../kit/live.js'
import { announce } from '../kit/notices.js'
import { chipsOf, linkTo } from '../kit/words.js'
import { changesSince } from './history.js'

export interface Question {
  readonly title: string
  /** What will follow, in plain words. A function is asked again whenever the form changes. */
  readonly consequence: string | (() => string)
  readonly confirm: string
  /** The way out, where "Cancel" would be mistaken for the change. */
  readonly dismiss?: string
  readonly reasonHint?: string
  readonly isDangerous: boolean
  /** Follows the key's name, in the notice. */
  readonly done: string
  /** The API's path, and what it is sent besides the key's name, the signature and the form. */
  readonly path: string
  readonly request: object
  readonly form?: Form
  /** The form decides the consequence, so it stands right under it. */
  readonly leadsWithForm?: boolean
  /** The words for a refusal that the operator can overcome in this dialog. */
  explain?(error: ApiError): string | undefined
}

/** The dialog names its key, and its outcome is shown even if it has been closed. */
export function ask(key: KeyJson | KeyName, question: Question): void {
  const { consequence, form } = question
  const seen = 'history' in key ? key : undefined
  const subject = h('p', {}, h('code', {}, key.key), h('small', {}, key.tenant))
  const dialog = new Dialog(question.title, subject)
  const signature = signatureForm(dialog.closing.signal, question.reasonHint)

  const callout = h('p', { className: question.isDangerous ? 'callout' : 'callout plain', ariaLive: 'polite' })
  const drawConsequence = (): void => setText(callout, typeof consequence === 'string' ? consequence : consequence())
  for (const field of form?.fields ?? []) field.addEventListener('change', drawConsequence)
  drawConsequence()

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
    const request = { ...name, ...question.request, ...signature.read(), ...form?.read() }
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
  if (question.dismiss) dialog.cancel.textContent = question.dismiss
  const labels = seen && Object.keys(seen.labels).length > 0 && chipsOf(seen.labels)
  const forms = question.leadsWithForm ? [form, signature] : [signature, form]
  dialog.show(labels, callout, ...forms.flatMap((one) => one?.fields ?? []))
}
