/** The dialogs of the rare changes. Each names the revision that was seen, so that a stale page changes nothing. */
import type { KeyDetail, KeyJson } from '../../present.js'
import type { KeyName } from '../kit/api.js'
import { ask } from './question.js'

export function mayBeErased({ state, stored, labels, request }: KeyJson): boolean {
  return state !== 'running' && (stored !== 'nothing' || Object.keys(labels).length > 0 || request !== null)
}

export function mayBeForcedFree({ state, response, hadEffect }: KeyDetail): boolean {
  const status = response && 'status' in response ? response.status : 0
  return state === 'completed' && status >= 400 && status < 500 && !hadEffect
}

export function askErase(key: KeyJson): void {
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

export function askForceFree(key: KeyJson): void {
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

export function askMarkHandled(key: KeyJson): void {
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
