import { type ClientRequest, request as httpRequest, type IncomingHttpHeaders } from 'node:http'
import { request as httpsRequest } from 'node:https'
import { setTimeout as sleep } from 'node:timers/promises'
import { messageOf } from '../core/events.js'
import type { Profile } from '../http/profiles.js'

export interface Sample {
  readonly url: URL
  readonly method: string
  /** Valid JSON. */
  readonly body: string
  readonly headers: Readonly<Record<string, string>>
  readonly profile: Profile
  readonly timeoutMs: number
}

/** How a request differs from the sample. */
export interface Variation {
  readonly key: string | undefined
  readonly body?: string
  readonly headers?: Readonly<Record<string, string>>
}

export interface Reply {
  /** 0 if no whole response came. The body then says why. */
  readonly status: number
  readonly headers: IncomingHttpHeaders
  readonly body: string
  readonly ms: number
}

const LARGEST_REPLY = 1024 * 1024

export const succeeded = ({ status }: Reply): boolean => status >= 200 && status < 300

/** The endpoint under test. Each request has a connection of its own, and none is ever sent again. */
export class Target {
  sent = 0

  constructor(readonly sample: Sample) {}

  async send(variation: Variation): Promise<Reply> {
    return (await this.prepare(variation)).release()
  }

  /** All but the last byte of each is sent first, so that they arrive together. */
  async sendTogether(variation: Variation, count: number): Promise<Reply[]> {
    const prepared = await Promise.all(Array.from({ length: count }, () => this.prepare(variation)))
    return Promise.all(prepared.map(({ release }) => release()))
  }

  async sendAndHangUp(variation: Variation, afterMs: number): Promise<void> {
    const { release, request } = await this.prepare(variation)
    void release()
    await sleep(afterMs)
    request.destroy()
  }

  private async prepare({
    key,
    body = this.sample.body,
    headers,
  }: Variation): Promise<{ request: ClientRequest; release(): Promise<Reply> }> {
    const { url, method, profile, timeoutMs } = this.sample
    const bytes = Buffer.from(body)
    const all: Record<string, string> = {
      'content-type': 'application/json',
      ...this.sample.headers,
      ...headers,
      'content-length': `${bytes.length}`,
    }
    delete all[profile.header.toLowerCase()]
    if (key !== undefined) all[profile.header] = key
    const request = (url.protocol === 'https:' ? httpsRequest : httpRequest)(url, {
      method,
      headers: all,
      agent: false,
      signal: AbortSignal.timeout(timeoutMs),
    })
    this.sent++
    let startedAt = performance.now()
    const reply = new Promise<Reply>((resolve) => {
      const fail = (error: Error): void =>
        resolve({
          status: 0,
          headers: {},
          body: error.name === 'AbortError' ? 'timed out' : messageOf(error),
          ms: performance.now() - startedAt,
        })
      request.setNoDelay(true)
      request.on('error', fail).on('response', (response) => {
        let text = ''
        response.setEncoding('utf8').on('error', fail)
        response.on('data', (chunk: string) => {
          text += chunk
          if (text.length > LARGEST_REPLY) request.destroy(new Error('the response is larger than 1 MiB'))
        })
        response.on('end', () =>
          resolve({
            status: response.statusCode ?? 0,
            headers: response.headers,
            body: text,
            ms: performance.now() - startedAt,
          }),
        )
      })
    })
    await Promise.race([reply, new Promise((written) => request.write(bytes.subarray(0, -1), written))])
    return {
      request,
      release() {
        startedAt = performance.now()
        request.end(bytes.subarray(-1))
        return reply
      },
    }
  }
}
